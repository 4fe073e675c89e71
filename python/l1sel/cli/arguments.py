"""The arguments that all commands share, and those generated from option dataclasses."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from typer import BadParameter, Option

Command = TypeVar("Command", bound=Callable[..., None])
DecimalMark = StrEnum("DecimalMark", {"point": ".", "comma": ","})
FUNCTION = "PKG.MODULE:NAME"


@dataclass(kw_only=True)
class ReadOptions:
    """How to read the checkpoints and the data."""

    model: Annotated[
        str | None,
        Option(
            metavar=FUNCTION,
            help="Builds the network when called; installed, or in the current directory. "
            "Hugging Face directories need none.",
        ),
    ] = None
    key: Annotated[str | None, Option(help="The model to load from a file with several.")] = None
    trust: Annotated[
        bool, Option("--trust", help="Also load pickled modules, which can run any code.")
    ] = False
    target: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The CSV's target; repeat for several.")
    ] = None
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="An input column; repeat, in order. Default: all numeric."),
    ] = None
    text: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The CSV's sentences; twice for pairs.")
    ] = None
    tokenizer: Annotated[
        str | None,
        Option(metavar="DIR|NAME", help="By default the one in the candidates' directories."),
    ] = None
    labels: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="The images' labels. Default: the CSV in --data."),
    ] = None
    unlabelled: Annotated[
        bool, Option("--unlabelled", help="The images' subdirectories are not their classes.")
    ] = False
    transform: Annotated[
        str | None,
        Option(metavar=FUNCTION, help="From a PIL image to a tensor. By default the model's own."),
    ] = None
    classes: Annotated[
        str | None,
        Option(metavar="A,B,...|FILE", help="Class names in order. By default the model's."),
    ] = None
    encoding: Annotated[
        str | None, Option(help="The CSV's encoding, if not Unicode or Windows-1252.")
    ] = None
    decimal: Annotated[
        DecimalMark | None, Option(help="The CSV's decimal mark, if it is ambiguous.")
    ] = None


def parse_checkpoint(text: str) -> Path:
    """Return `text`, an existing path or a name on Hugging Face. `Path` would drop a "./"."""
    from l1sel.models.adapters.huggingface.hub_download import is_model_name

    if not (os.path.exists(text) or is_model_name(text)):
        raise BadParameter(f"{text!r} does not exist, and is no owner/name on Hugging Face.")
    return Path(text)


def generate_parameters(
    options: type, include: Callable[[str], bool] = bool
) -> list[inspect.Parameter]:
    """Return a parameter for each command-line field of `options` whose name passes `include`."""
    parameters = []
    for field in fields(options):
        kind, default = field.metadata["values"].on_command_line, field.default
        if kind is None or not include(field.name):
            continue
        if isinstance(kind, tuple):
            kind = _create_enum(field.name, kind)
            default = default and kind(default)
        flag = [f"--{field.name.replace('_', '-')}"] if default is False else []
        annotation = Annotated[kind | None, Option(*flag, help=field.metadata["meaning"])]  # type: ignore[valid-type]
        parameters.append(_create_parameter(field.name, annotation, default))
    return parameters


def add_parameters(*parameters: inspect.Parameter) -> Callable[[Command], Command]:
    """Return a decorator that declares `ReadOptions` and `parameters` to typer.

    The command receives them in `**arguments`, except those that it declares itself.
    """

    def extend_signature(command: Command) -> Command:
        signature = inspect.signature(command)
        declared = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        shared = [_create_parameter(f.name, f.type, f.default) for f in fields(ReadOptions)]
        added = [p for p in (*shared, *parameters) if p.name not in signature.parameters]
        command.__signature__ = signature.replace(parameters=declared + added)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in declared + added}
        return command

    return extend_signature


def split_arguments(arguments: dict[str, Any]) -> tuple[ReadOptions, dict[str, Any]]:
    """Split a command's `**arguments` into its read options and its function's options."""
    options = {name: v.value if isinstance(v, Enum) else v for name, v in arguments.items()}
    return ReadOptions(
        **{field.name: options.pop(field.name) for field in fields(ReadOptions)}
    ), options


def _create_enum(name: str, choices: tuple[str, ...]) -> Any:
    return cast(Any, StrEnum)(name, {choice: choice for choice in choices})


def _create_parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
