"""Reads the file or directory that `--data` names into rows for the API."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from l1sel.cli.networks import ModelLoader
from l1sel.cli.preprocessing import load_tokenizer, load_transform
from l1sel.data.rows import LABEL_KEYS
from l1sel.graph.graph import collect_tensors
from l1sel.io import images
from l1sel.io.label_columns import LabelColumns
from l1sel.io.npz import NpzArchive
from l1sel.io.tabular import read_table
from l1sel.io.text import read_sentences, tokenize_in_batches
from l1sel.models.adapters.huggingface.configs import set_source
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.reporting.text import escape_text
from l1sel.utils.extras import require_installed
from l1sel.utils.regular_files import require_regular_file
from l1sel.utils.signatures import get_parameters

_CSV_SUFFIXES = (".csv", ".tsv")


class Data(NamedTuple):
    rows: Any
    groups: np.ndarray | None = None


class DataReader:
    """Prints how it interprets each file, since only the user can spot a wrong column or order."""

    def __init__(
        self, networks: ModelLoader, needs_labels: bool, echo: Callable[[str], object]
    ) -> None:
        self.networks, self.sources, self.needs_labels = networks, networks.sources, needs_labels
        self.columns = self.sources.column or []
        self.files: list[Path] = []
        self._echo, self._preprocessor_source = echo, ""

    def read(self, path: Path, groups: str | None = None) -> Data:
        sources = self.sources
        labelling = LabelColumns(
            sources.target or (),
            groups,
            sources.decimal,
            self.networks.read_class_names,
            sources.encoding,
        )
        self.files.append(path)
        try:
            if path.is_dir():
                return self._read_images(path, labelling)
            require_regular_file(path)
            if path.suffix.lower() == ".npz":
                return self._read_arrays(path, groups)
            if self.needs_labels and not labelling.target:
                raise ValueError("a CSV needs --target COLUMN; or pass an .npz or images")
            read_csv = self._read_sentences if sources.text else self._read_table
            return read_csv(path, labelling)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    def attach_preprocessing(self, model: nn.Module | None) -> None:
        """Make `model` save with the tokenizer or processor that prepared its rows."""
        if self._preprocessor_source and model is not None and is_pretrained(model):
            set_source(model, self._preprocessor_source)

    def _print_note(self, text: str) -> None:
        if len(self.files) == 1 or self.files[0].is_dir():
            self._echo(escape_text(text))

    def _reject_options(self, kind: str, *options: str) -> None:
        for option in options:
            if getattr(self.sources, option):
                raise ValueError(f"--{option} does not apply to {kind}")

    def _read_arrays(self, path: Path, groups: str | None) -> Data:
        """Pass `x` as the model's first argument, and other arrays as keyword arguments."""
        self._reject_options("an .npz file", "target", "column", "text", "labels", "transform")
        with path.open("rb") as file:
            arrays = NpzArchive(file)
            label = next((name for name in ("y", *LABEL_KEYS) if name in arrays), None)
            others = [name for name in arrays if name not in ("x", *LABEL_KEYS)]
            parameters = _get_argument_names(self.networks.example) if others else []
            accepted = parameters[1:] if "x" in arrays else parameters
            named = {name: arrays[name] for name in others if name in accepted}
            if not ("x" in arrays or named) or (self.needs_labels and label is None):
                expected = "the arrays x and y" if self.needs_labels else "the array x"
                raise ValueError(f"the file must hold {expected}, and has {list(arrays)}")
            if groups is not None and groups not in arrays:
                raise ValueError(f"--groups: no array {groups!r} among {list(arrays)}")
            if unused := [name for name in others if name not in (*named, groups)]:
                self._print_note(f"Unused arrays, which match no argument: {_format_names(unused)}")
            ids = None if groups is None else np.unique(arrays[groups], return_inverse=True)[1]
            y = [] if label is None else [arrays[label]]
            if "x" not in arrays:
                return Data(named | dict(zip(["labels"], y, strict=False)), ids)
            if named and not y:  # a tuple's last element would be read as the labels
                return Data({parameters[0]: arrays["x"], **named}, ids)
            return Data((arrays["x"], *([named] if named else []), *y), ids)

    def _read_table(self, path: Path, labelling: LabelColumns) -> Data:
        self._reject_options("a CSV of numbers", "labels", "transform", "tokenizer")
        # Store the columns, so that a holdout file is read in the same order.
        x, y, groups, self.columns = read_table(path, labelling, self.columns)
        self._print_note(f"{x.shape[1]:,} input columns, in order: {_format_names(self.columns)}")
        return Data((x,) if y is None else (x, y), groups)

    def _read_sentences(self, path: Path, labelling: LabelColumns) -> Data:
        self._reject_options("a CSV of sentences", "column", "labels", "transform")
        columns = self.sources.text or []
        if len(columns) > 2:
            raise ValueError(f"--text takes one column, or two for pairs, not {columns}")
        require_installed("transformers", "--text")
        sentences = read_sentences(path, columns, labelling)
        (tokenizer, source), max_length = load_tokenizer(self.networks, sentences.texts)
        self._preprocessor_source = source or ""
        self._print_note(f"{len(sentences.texts[0]):,} texts, tokenized as in {source}")
        batches, groups = tokenize_in_batches(sentences, tokenizer, max_length)
        # BERT's tokenizer also serves DistilBERT, which takes no token_type_ids.
        networks = self.networks
        if networks.has_one_architecture and "token_type_ids" not in _get_argument_names(
            networks.example
        ):
            for batch in batches:
                batch.pop("token_type_ids", None)
        return Data(batches, groups)

    def _read_images(self, directory: Path, labelling: LabelColumns) -> Data:
        self._reject_options("a directory of images", "text", "tokenizer")
        require_installed("PIL", "a directory of images")
        all_files = images.list_visible_files(directory)
        files = [path for path in all_files if path.suffix.lower() in images.SUFFIXES]
        if not files:
            raise ValueError(f"the directory holds no images ({', '.join(images.SUFFIXES)})")
        transform, source = load_transform(self.networks, files[0])
        self._preprocessor_source = source or ""
        is_flat = all(path.parent == directory for path in files)
        if labelling.columns:
            dataset = self._read_image_labels(directory, files, all_files, labelling)
        elif self.sources.labels:
            raise ValueError("--labels needs --target COLUMN")
        elif self.sources.unlabelled or (is_flat and not self.needs_labels):
            dataset = images.Images(files)
        else:
            count = partial(self._count_outputs, files[0], transform)
            dataset, order = images.label_by_directory(
                directory, files, self.networks.read_class_names(), count
            )
            self._print_note(f"Classes by directory: {_format_names(order)}")
        unread = [path.name for path in sorted(set(all_files) - {*dataset.files, *self.files})]
        note = f"{len(dataset.files):,} images{', unlabelled' if dataset.y is None else ''}"
        if unread:
            note += f"; {len(unread):,} other files were not used: {_format_names(unread, 3)}"
        self._print_note(note)
        return Data(images.iterate_rows(dataset, transform), dataset.groups)

    def _read_image_labels(
        self, directory: Path, files: list[Path], paths: list[Path], labelling: LabelColumns
    ) -> images.Images:
        tables = [p for p in paths if p.parent == directory and p.suffix.lower() in _CSV_SUFFIXES]
        is_holdout = len(self.files) > 1
        if self.sources.labels and not (is_holdout and tables):
            tables = [self.sources.labels]
        if len(tables) != 1:
            raise ValueError(f"expected one CSV file of labels, found {len(tables)}; pass --labels")
        self.files.append(tables[0])
        try:
            require_regular_file(tables[0])
            column = next(iter(self.columns), None)
            return images.label_from_csv(tables[0], directory, files, labelling, column)
        except ValueError as error:
            raise ValueError(f"{tables[0].name}: {error}") from error

    @torch.no_grad()
    def _count_outputs(self, image: Path, transform: images.Transform) -> int:
        if (model := self.networks.example) is None:
            return 0
        parameter = next(model.parameters(), torch.empty(0))
        try:
            output = model(images.decode_image(image, transform)[None].to(parameter))
        except RuntimeError as error:
            raise ValueError(f"the model fails on {image.name}: {error}") from error
        return collect_tensors(output)[0][0].numel()


def _get_argument_names(model: nn.Module | None) -> list[str]:
    return [] if model is None else list(get_parameters(model.forward))


def _format_names(names: list[str], limit: int = 20) -> str:
    return ", ".join(names if len(names) <= limit else [*names[:limit], "..."])
