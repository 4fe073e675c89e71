"""The command line. Commands import torch lazily, so that --help is fast."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from enum import IntEnum, StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import l1sel
from l1sel.cli.arguments import (
    FUNCTION,
    add_parameters,
    generate_parameters,
    parse_checkpoint,
    split_arguments,
)
from l1sel.goal import SELECT_ONLY_OPTIONS, Goal
from l1sel.options import Options
from l1sel.pruning.plan import DEFAULT_METHODS, METHODS, Settings

if TYPE_CHECKING:
    from l1sel.reporting.result import Selection


class Exit(IntEnum):
    CANDIDATES = 1
    INPUT = 2
    WRITING = 3


def _format_epilog(*examples: str) -> str:
    """Return the help's footer. Click does not rewrap a paragraph that starts with a backspace."""
    codes = [
        "0  success",
        "1  check: a candidate failed; select: all of them did",
        "2  invalid arguments, paths or data",
        "3  the result could not be written",
    ]
    return "\n  ".join(["\b\nExamples:", *examples]) + "\n  ".join(["\n\n\b\nExit codes:", *codes])


CHECK = "l1sel check runs/ --model nets:MLPNet --data rows.npz"
SELECT = "l1sel select runs/ --model nets:MLPNet --data rows.npz --out best"
SELECT_CSV = "l1sel select a.pt b.pt --model nets:build --data homes.csv --target price"
SELECT_TEXT = "l1sel select runs/ --data reviews.csv --text review --target label --out best"
COMPRESS = "l1sel compress distilbert/ --data reviews.csv --text review --speedup 2 --out small"
COMPRESS_IMAGES = "l1sel compress resnet/ --data photos/ --macs 0.7 --export small.onnx"
PRUNE = "l1sel prune dense.pt --model nets:MLPNet --data rows.npz --sparsity 0.9 --out runs"

Pruner = StrEnum("Pruner", METHODS)  # type: ignore[misc]
Cost = StrEnum("Cost", ["macs", "ms", "bytes"])

Paths = Annotated[
    list[Path],
    typer.Argument(
        parser=parse_checkpoint,
        metavar="CHECKPOINTS",
        help="Files, directories, or names on Hugging Face.",
    ),
]
Dense = Annotated[
    Path,
    typer.Argument(
        parser=parse_checkpoint,
        metavar="CHECKPOINT",
        help="The dense network: a file, a directory, or a name on Hugging Face.",
    ),
]
Data = Annotated[Path, Option(exists=True, help="An .npz, a CSV, or a directory of images.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="Write the model and its reports here.")]
Export = Annotated[
    Path | None, Option(dir_okay=False, help="Also write the model as an .onnx or a .pt2 file.")
]
Holdout = Annotated[str, Option(metavar="FRACTION|FILE|auto", help="Held-out rows; 0 for none.")]
Groups = Annotated[
    str | None,
    Option(metavar="NAME", help="A column or array of groups that no split may separate."),
]
ClassWeight = Annotated[
    str | None, Option(metavar="balanced|W,W,...", help="The loss weight of each class.")
]
Loss = Annotated[str | None, Option(metavar=FUNCTION, help="loss(output, y): one value per row.")]
OtherModel = Annotated[str | None, Option(metavar=FUNCTION, help="Its factory, if not --model.")]
OtherKey = Annotated[str | None, Option(help="As --key, for that checkpoint.")]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    epilog=_format_epilog("l1sel demo", COMPRESS, PRUNE, CHECK, SELECT),
)


def _show_version(requested: bool) -> None:
    if requested:
        typer.echo(f"l1sel {l1sel.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", is_eager=True, callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Pick the best of many pruned networks, and get it back sparser and more accurate."""


@app.command()
def demo() -> None:
    """Train a small network on digits, prune it 60 ways, and select."""
    if find_spec("sklearn") is None:
        typer.echo("The demo needs scikit-learn: pip install scikit-learn", err=True)
        raise typer.Exit(1)
    from l1sel.cli.demo import run_demo

    run_demo(typer.echo)


@app.command(epilog=_format_epilog(COMPRESS, COMPRESS_IMAGES))
@add_parameters(
    *generate_parameters(Goal),
    *generate_parameters(Options, lambda n: n not in (*SELECT_ONLY_OPTIONS, "workers")),
)
def compress(
    checkpoint: Dense,
    data: Data,
    out: Out = None,
    export: Export = None,
    holdout: Holdout = "auto",
    groups: Groups = None,
    class_weight: ClassWeight = None,
    loss: Loss = None,
    **arguments: Any,
) -> None:
    """Make one network smaller and faster, to a goal. The data needs no labels."""
    from l1sel.cli.inputs import DataReader
    from l1sel.cli.networks import ModelLoader
    from l1sel.cli.select import check_outputs, read_data, record_provenance, try_export

    sources, options = split_arguments(arguments)
    with _report_errors(Exit.INPUT):
        goal = Goal(**{field.name: options.pop(field.name) for field in fields(Goal)})
        # compress has defaults of its own for some of the options that were not given.
        options = {name: v for name, v in options.items() if v != getattr(Options, name)}
        options.update(holdout=holdout, groups=groups, class_weight=class_weight, loss=loss)
        networks = ModelLoader([checkpoint], sources)
        dense, inputs = (
            networks.single_model,
            DataReader(networks, needs_labels=False, echo=typer.echo),
        )
        rows = read_data(inputs, data, options)
        check_outputs(inputs, out, export)
        Options(**options)  # validates them before the slow steps
        rows = try_export(networks, rows, export)
        result = record_provenance(l1sel.compress(dense, rows, **vars(goal), **options), inputs)
    _show_and_save(result, out, export, sources.model)


@app.command(epilog=_format_epilog(PRUNE))
@add_parameters(*generate_parameters(Settings, lambda name: not name.startswith(METHODS)))
def prune(
    checkpoint: Dense,
    out: Annotated[Path, Option(metavar="DIR", help="Write the candidates here.")],
    sparsity: Annotated[
        list[float] | None,
        Option(metavar="FRACTION", help="Of the weights to zero (narrow: of the MACs); repeat."),
    ] = None,
    data: Annotated[
        Path | None, Option(exists=True, help="For all methods but random and magnitude.")
    ] = None,
    method: Annotated[
        list[Pruner] | None,
        Option(help=f"Repeat for several. By default {', '.join(DEFAULT_METHODS)}."),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="MODULE", help="A layer to leave dense; repeat.")
    ] = None,
    setting: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A pruner's setting, such as mfac_steps=8."),
    ] = None,
    **arguments: Any,
) -> None:
    """Prune one dense checkpoint into a directory of candidates."""
    from l1sel.cli.prune import format_pool_summary, parse_settings, prune_checkpoint, write_pool
    from l1sel.reporting.text import escape_text

    sources, options = split_arguments(arguments)
    methods = [str(name) for name in method or DEFAULT_METHODS]
    with _report_errors(Exit.INPUT):
        options |= {"exclude": exclude or [], **parse_settings(setting or [])}
        pool, dtypes = prune_checkpoint(
            checkpoint, sources, data, out, sparsity, methods, options, typer.echo
        )
    with _report_errors(Exit.WRITING):
        write_pool(pool, dtypes, out)
    typer.echo(f"{format_pool_summary(pool)}\n\nSaved in {escape_text(out)}")


@app.command(epilog=_format_epilog(CHECK))
@add_parameters(*generate_parameters(Options, lambda name: name in ("head", "task")))
def check(checkpoints: Paths, data: Data, **arguments: Any) -> None:
    """Show whether each candidate loads, its head, width and sparsity."""
    from l1sel.cli.check import run_check
    from l1sel.cli.inputs import DataReader
    from l1sel.cli.networks import ModelLoader
    from l1sel.cli.select import choose_task

    sources, options = split_arguments(arguments)
    with _report_errors(Exit.INPUT):
        networks = ModelLoader(checkpoints, sources)
        task = choose_task(networks, options)
        rows = DataReader(networks, task != "causal_lm", echo=typer.echo).read(data).rows
        ready = run_check(networks.pool, rows, options["head"], task, typer.echo)
    raise typer.Exit(0 if ready else Exit.CANDIDATES)


@app.command(epilog=_format_epilog(SELECT, SELECT_CSV, SELECT_TEXT))
@add_parameters(*generate_parameters(Options))
def select(
    checkpoints: Paths,
    data: Data,
    out: Out = None,
    export: Export = None,
    dense: Annotated[
        Path | None,
        Option(
            parser=parse_checkpoint,
            metavar="CHECKPOINT",
            help="The network that the candidates were pruned from.",
        ),
    ] = None,
    dense_model: OtherModel = None,
    dense_key: OtherKey = None,
    teacher: Annotated[
        Path | None,
        Option(
            parser=parse_checkpoint,
            metavar="CHECKPOINT",
            help="A network whose outputs are the targets.",
        ),
    ] = None,
    teacher_model: OtherModel = None,
    teacher_key: OtherKey = None,
    holdout: Holdout = "auto",
    groups: Groups = None,
    class_weight: ClassWeight = None,
    loss: Loss = None,
    front: Annotated[bool, Option("--front", help="Also keep the Pareto front.")] = False,
    front_by: Annotated[
        Cost | None, Option(help="As --front, by this cost and not weights.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster; auto finds it.")
    ] = None,
    **arguments: Any,
) -> None:
    """Pick the best candidate and refit it."""
    from l1sel.cli.inputs import DataReader
    from l1sel.cli.networks import ModelLoader
    from l1sel.cli.select import (
        check_outputs,
        choose_task,
        read_data,
        require_separate_output,
        run_select,
        try_export,
    )

    sources, options = split_arguments(arguments)
    options["front"] = front_by.value if front_by else front
    options["backend"] = "ray" if ray else "local"
    with _report_errors(Exit.INPUT):
        networks = ModelLoader(checkpoints, sources)
        others = {
            "dense": networks.load_reference("--dense", dense, dense_model, dense_key),
            "teacher": networks.load_reference("--teacher", teacher, teacher_model, teacher_key),
        }
        options |= {name: model for name, model in others.items() if model is not None}
        options.update(holdout=holdout, groups=groups, class_weight=class_weight, loss=loss)
        options["task"] = choose_task(networks, options)
        needs_labels = not (dense or teacher or options["task"] == "causal_lm")
        inputs = DataReader(networks, needs_labels, echo=typer.echo)
        rows = read_data(inputs, data, options)
        require_separate_output(out, networks.pool, checkpoints)
        check_outputs(inputs, out, export)
        Options(**options)  # validates them before the slow steps
        rows = try_export(networks, rows, export)
        result = run_select(inputs, rows, ray, options)
    _show_and_save(result, out, export, sources.model)


def _show_and_save(
    result: "Selection", out: Path | None, export: Path | None, factory: str | None
) -> None:
    """Write both outputs even if one fails. If none was written, keep the result elsewhere."""
    from l1sel.reporting.text import escape_text

    typer.echo(result)
    if out is None and export is None:
        typer.echo("Nothing was saved: pass --out DIR or --export FILE to keep the model.")
        return
    successes = [] if out is None else [_try_save(result, out, factory)]
    if export is not None:
        successes.append(False)
        with suppress(typer.Exit), _report_errors(Exit.WRITING):
            result.export(export)
            typer.echo(f"Exported {escape_text(export)}")
            successes[-1] = True
    if not any(successes):
        with _report_errors(Exit.WRITING):
            recovery_directory = Path(tempfile.mkdtemp(prefix="l1sel-result-"))
            if not _try_save(result, recovery_directory, factory):
                recovery_directory.rmdir()
    if not all(successes):
        raise typer.Exit(Exit.WRITING)


def _try_save(result: "Selection", directory: Path, factory: str | None) -> bool:
    """Save `result`, and print the line that loads it. `factory` is the value of --model."""
    from l1sel.io.load_code import format_load_code
    from l1sel.reporting.files import save_result
    from l1sel.reporting.text import escape_text

    with suppress(typer.Exit), _report_errors(Exit.WRITING):
        saved = save_result(result, directory)
        names = [name for name in saved if not name.startswith("front-")]
        names += [f"{len(saved) - len(names)} front-* files"] if len(names) < len(saved) else []
        typer.echo(escape_text(f"Saved {', '.join(names[:-1])} and {names[-1]} in {directory}"))
        if result.model is not None:
            code = format_load_code(result.model, directory / saved[0], factory)
            typer.echo(f"Load it with:\n{escape_text(code)}")
        return True
    return False


@contextmanager
def _report_errors(code: Exit) -> Iterator[None]:
    """Print errors and warnings without tracebacks, and exit with `code` on an error."""
    from l1sel.reporting.text import escape_text
    from l1sel.sources.base import AllCandidatesFailedError

    def show_warning(message: object, *_: object) -> None:
        typer.echo(f"Warning: {escape_text(str(message))}", err=True)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    except (ValueError, TypeError, OSError) as error:
        lines = (
            str(error).split("\n") if isinstance(error, AllCandidatesFailedError) else [str(error)]
        )
        typer.echo("Error: " + "\n".join(map(escape_text, lines)), err=True)
        raise typer.Exit(
            Exit.CANDIDATES if isinstance(error, AllCandidatesFailedError) else code
        ) from error
