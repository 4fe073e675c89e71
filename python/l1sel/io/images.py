"""Reads a directory of images, labelled by subdirectory or by a CSV file, or unlabelled."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from l1sel.io.label_columns import LabelColumns, describe_unknown_class, match_class_names
from l1sel.utils.arrays import as_tensor
from l1sel.utils.extras import import_optional

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")  # others may run external programs

Transform = Callable[[Any], Any]  # from a PIL image to the model's input


class Images(NamedTuple):
    files: list[Path]
    y: np.ndarray | None = None
    groups: np.ndarray | None = None


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files under `directory` in sorted order, except hidden ones."""
    files, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        visited.add(os.path.realpath(parent))
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith((".", "__"))
            and os.path.realpath(Path(parent, name)) not in visited
        )
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return files


def label_by_directory(
    directory: Path, files: list[Path], names: Sequence[str], count_outputs: Callable[[], int]
) -> tuple[Images, list[str]]:
    """Label `files` by subdirectory, and also return a "name = class" string for each.

    A subdirectory is one of the class `names` or a class index. Otherwise its class is its
    position in sorted order, as in torchvision. `count_outputs` is called only if needed.
    """
    parts = [path.relative_to(directory).parts for path in files]
    subdirectories = sorted({components[0] for components in parts})
    if top_level := [components[0] for components in parts if len(components) == 1]:
        raise ValueError(
            f"{top_level[0]} is not in a class subdirectory; move it into one, or name the "
            "label column of a CSV file with --target"
        )
    indices = match_class_names(subdirectories, names)
    if len(indices) < len(subdirectories):
        if all(name.isdecimal() for name in subdirectories):
            indices = _number_directories(subdirectories, count_outputs())
        elif names:
            unknown = next(name for name in subdirectories if name not in indices)
            raise ValueError(
                f"directory {describe_unknown_class(unknown, names)}, or pass --unlabelled"
            )
        else:
            count, found = max(2, count_outputs()), ", ".join(subdirectories[:3])
            if len(subdirectories) != count or all(len(components) > 2 for components in parts):
                raise ValueError(
                    f"expected a directory of images for each of the model's {count} classes, "
                    f"found {len(subdirectories)} ({found}); list the classes in output order "
                    "with --classes, or pass --unlabelled"
                )
            indices = {name: index for index, name in enumerate(subdirectories)}
    y = np.array([indices[components[0]] for components in parts])
    return Images(files, y), [f"{name} = {indices[name]}" for name in subdirectories]


def _number_directories(names: list[str], output_count: int) -> dict[str, int]:
    """Return the class of each directory in the sorted `names`, all of which are decimal."""
    class_count = max(2, output_count)
    if not output_count or max(map(int, names)) < class_count:
        return {name: int(name) for name in names}
    # torchvision sorts "10" before "2", so the order is certain only if both sorts agree.
    if len(names) == class_count and names == sorted(names, key=int):
        return {name: index for index, name in enumerate(names)}
    raise ValueError(
        f"the directory {max(names, key=int)!r} is not a class number from 0 to {class_count - 1}; "
        "list the directories in the order of the model's outputs with --classes"
    )


def label_from_csv(
    labels: Path, directory: Path, files: list[Path], labelling: LabelColumns, column: str | None
) -> Images:
    """Return the images that the CSV file `labels` lists by path, name or stem in `column`.

    If `column` is None, it is the column that names the most of `files`.
    """
    table = labelling.read_table(labels)
    paths_by_name = defaultdict(set)
    for path in files:
        relative = path.relative_to(directory)
        full_paths = relative, directory.absolute().name / relative, path.absolute()
        for name in (*full_paths, relative.with_suffix(""), path.name, path.stem):
            paths_by_name[_normalize_path(str(name))].add(path)

    def find_paths(index: int) -> list[set[Path]]:
        return [paths_by_name.get(_normalize_path(cell), set()) for cell in table.columns[index]]

    def score_column(index: int) -> tuple[int, bool]:
        has_suffix = table.columns[index][0].lower().endswith(SUFFIXES)
        return sum(map(bool, find_paths(index))), has_suffix

    targets = [table.find_column(name) for name in labelling.target]
    others = [index for index in range(len(table.header)) if index not in targets]
    scores = {
        index: score_column(index) for index in ([table.find_column(column)] if column else others)
    }
    best = [index for index, score in scores.items() if score == max(scores.values())]
    listed = find_paths(best[0]) if best else []
    if not any(listed) or any(find_paths(index) != listed for index in best[1:]):
        raise ValueError(f"no single column names the images in {directory}; pass --column")
    for row, paths in enumerate(listed):
        if len(paths) != 1:
            cell = table.columns[best[0]][row]
            raise table.create_cell_error(
                row, best[0], f"{len(paths) or 'no'} images are named {cell!r}"
            )
    listed_files = [min(paths) for paths in listed]
    return Images(listed_files, labelling.read_targets(table), labelling.read_group_ids(table))


def iterate_rows(images: Images, transform: Transform) -> Iterator[Any]:
    """Yield batches of one row, decoded lazily on several threads."""
    decode, thread_count = partial(decode_image, transform=transform), torch.get_num_threads()
    chunk_size = 8 * thread_count
    with ThreadPoolExecutor(thread_count) as executor:
        for start in range(0, len(images.files), chunk_size):
            chunk = images.files[start : start + chunk_size]
            for row, x in enumerate(executor.map(decode, chunk), start):
                yield x[None] if images.y is None else (x[None], images.y[row : row + 1])


def decode_image(path: Path, transform: Transform) -> Tensor:
    """Return `transform` of the image at `path`, after EXIF rotation and conversion to RGB."""
    pillow = import_optional("PIL.Image", "reading images")
    operations = import_optional("PIL.ImageOps", "reading images")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    try:
        with pillow.open(path, formats=_FORMATS) as image:
            operations.exif_transpose(image, in_place=True)
            if image.mode.startswith(("I", "F")):  # convert would clip the values to 0..255
                is_16_bit = image.mode.startswith("I;16") or image.format == "PPM"
                image = pillow.fromarray(_scale_to_bytes(np.asarray(image), is_16_bit))
            if image.has_transparency_data:  # onto white, as transformers' processors do
                background = pillow.new("RGBA", image.size, "white")
                image = pillow.alpha_composite(background, image.convert("RGBA"))
            image = image.convert("RGB")
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error
    try:
        return as_tensor(transform(image), "the transform's output")
    except Exception as error:  # the user's code
        raise ValueError(f"transform fails on {path}: {type(error).__name__}: {error}") from error


def _scale_to_bytes(values: np.ndarray, is_16_bit: bool) -> np.ndarray:
    """Scale by the first usual range that holds `values`, or else from their minimum to maximum."""
    is_float = values.dtype.kind == "f"
    values = values.astype(np.float64)
    if not np.isfinite(values).all():
        raise ValueError("some pixels are NaN or infinite")
    low, high = values.min(), values.max()
    integer_ranges = (65535,) if is_16_bit else (255, 65535)
    # Resampling overshoots a range slightly, so the values are rounded for the comparison.
    for white in (1, 255, 65535) if is_float else integer_ranges:
        if round(low) >= 0 and round(high) <= white:
            low, high = 0, white
            break
    return ((values - low) * (255 / (high - low or 1))).round().clip(0, 255).astype(np.uint8)


def _normalize_path(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
