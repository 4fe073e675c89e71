"""The options of `select`, declared once.

Signatures, help, the command line and the stages' configs all follow from `Options`.
This module imports no torch, so that `l1sel --help` answers at once.
"""

from __future__ import annotations

import inspect
import math
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

if TYPE_CHECKING:
    import torch
    from _typeshed import DataclassInstance
    from torch import Tensor, nn

Kind = Literal["classification", "multilabel", "regression", "embedding", "causal_lm"]
COSTS = "macs", "ms", "bytes"


class Constraint(NamedTuple):
    """The values that an option takes, beside a default of None."""

    allows: Callable[[Any], bool]
    description: str  # completes "it must be ..."
    on_command_line: type | tuple[str, ...] | None  # None if a command has to read it itself


def _is_nonnegative(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _is_module(value: Any) -> bool:
    from torch import nn

    return isinstance(value, nn.Module)


def _is_radius(value: Any) -> bool:
    pair = isinstance(value, list | tuple) and len(value) == 2
    return all(map(_is_nonnegative, value if pair else [value]))


def _is_holdout(value: Any) -> bool:
    if isinstance(value, str):
        return value == "auto"
    return not isinstance(value, Real) or 0 <= float(value) < 1


def accept_choices(*choices: str) -> Constraint:
    return Constraint(lambda value: value in choices, f"one of {choices}", choices)


ANY = Constraint(lambda _: True, "anything", None)
TEXT = Constraint(lambda _: True, "a name", str)
FLAG = Constraint(lambda value: value in (True, False), "True or False", bool)
NONNEGATIVE = Constraint(_is_nonnegative, "a finite number, 0 or more", float)
INTEGER = Constraint(lambda value: isinstance(value, Integral), "a whole number", int)
COUNT = Constraint(
    lambda value: not isinstance(value, bool) and isinstance(value, Integral) and int(value) >= 1,
    "a whole number, 1 or more",
    int,
)
# A large limit is commonly written as a float, such as 200e6. `check_values` makes it an int.
LIMIT = Constraint(
    lambda value: COUNT.allows(int(value) if _is_whole_float(value) else value),
    COUNT.description,
    float,
)
MODULE = Constraint(_is_module, "an nn.Module", None)
DIRECTORY = Constraint(
    lambda value: isinstance(value, str | os.PathLike) and value != "", "a directory", str
)


def option[Default](default: Default, values: Constraint, meaning: str) -> Default:
    """Declare a dataclass field with the `values` that it takes, and its `meaning` for help."""
    return field(default=default, metadata={"values": values, "meaning": meaning})


def check_values(options: Any) -> None:
    """Raise ValueError for the first `option` field of `options` whose value is not allowed."""
    for each in fields(options):
        value, values = getattr(options, each.name), each.metadata["values"]
        if not ((value is None and each.default is None) or values.allows(value)):
            raise ValueError(f"{each.name} must be {values.description}, not {value!r}")
        if values is LIMIT and value is not None:
            object.__setattr__(options, each.name, int(value))


def document_options(
    function: Callable[..., Any], options: type, without: Sequence[str] = ()
) -> None:
    """List the `**options` of `function` in its signature and docstring, for `help`."""
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    own = [p for p in own if p.kind is not p.VAR_POSITIONAL]
    lines = [inspect.getdoc(function) or "", "", "Options:"]
    wrapper = textwrap.TextWrapper(96, " " * 4, " " * 8, break_on_hyphens=False)
    for each in fields(options):
        if each.name not in without:
            kind = inspect.Parameter.KEYWORD_ONLY
            own.append(
                inspect.Parameter(each.name, kind, default=each.default, annotation=each.type)
            )
            text = f"{each.name}: {each.metadata['meaning']}"
            lines.append(wrapper.fill(text))
    function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    function.__doc__ = "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class Options:
    method: Literal["race", "exhaustive", "paper"] = option(
        "race",
        accept_choices("race", "exhaustive", "paper"),
        "Whether losers are dropped as the sample grows, all run on all rows, or the paper's "
        "algorithm runs to the letter.",
    )
    task: Kind | None = option(
        None,
        accept_choices(*get_args(Kind)),
        "What the outputs mean. By default it is inferred from the model and the targets.",
    )
    head: str | None = option(None, TEXT, "The last layer's module name. By default it is found.")
    groups: Any = option(
        None, ANY, "One label a row. A group never straddles the folds or the hold-out."
    )
    class_weight: Literal["balanced"] | Sequence[float] | Mapping[int, float] | None = option(
        None, ANY, "'balanced', or a weight for each class: what the classes are worth to you."
    )
    ignore_index: int | None = option(
        None,
        INTEGER,
        "The label of tokens or pixels to leave out. By default -100, and 255 where it cannot be "
        "a class.",
    )
    loss: Callable[[Any, Tensor], Tensor] | None = option(
        None,
        Constraint(callable, "a function of the output and y", None),
        "loss(output, y) gives one value a row, lower being better. It ranks the candidates, "
        "accepts refits and is reported.",
    )
    refit: bool = option(
        True, FLAG, "Refit the heads that allow it. Otherwise every candidate races as it is."
    )
    penalty: float | None = option(
        None,
        NONNEGATIVE,
        "The L1 penalty times the square root of the rows. If given, the head is always that "
        "Lasso's; by default the data choose it.",
    )
    pull: float | None = option(
        None,
        NONNEGATIVE,
        "Strength of the ridge penalty that keeps the new head near the original. By default "
        "the data choose it, or it is 0 if a penalty is given.",
    )
    group: bool = option(False, FLAG, "Penalise whole features, so that more of them go unread.")
    max_nonzero: int | None = option(None, LIMIT, "The most nonzero weights in the head.")
    regrow: bool = option(False, FLAG, "Let head weights that came as zero become nonzero.")
    prune_unused: bool = option(True, FLAG, "Zero the winner's weights that feed no output.")
    max_weights: int | None = option(
        None, LIMIT, "Only candidates with at most this many nonzero weights compete."
    )
    max_macs: int | None = option(None, LIMIT, "The same limit on multiply-adds for a row.")
    max_ms: float | None = option(
        None, NONNEGATIVE, "The same limit on the measured milliseconds for a row."
    )
    max_bytes: int | None = option(None, LIMIT, "The same limit on the size of the saved weights.")
    front: bool | Literal["macs", "ms", "bytes"] | Mapping[Any, float] = option(
        False,
        Constraint(
            lambda value: isinstance(value, Mapping) or value in (True, False, *COSTS),
            f"True, False, one of {COSTS}, or a mapping from key to cost",
            None,
        ),
        "Also find the best at every cost: nonzero weights if True, or the cost that it names.",
    )
    max_drop: float | None = option(
        None,
        NONNEGATIVE,
        "Return the cheapest candidate within this much of dense: a fall in accuracy, agreement "
        "(0.01 is a point), cosine or rank correlation, or a relative rise in perplexity or loss. "
        "The cost is that of front, or else multiply-adds.",
    )
    dense: nn.Module | None = option(
        None,
        MODULE,
        "The network that the candidates came from: the report's reference, what repair fits to, "
        "and the teacher if the data has no labels.",
    )
    repair: bool | int | None = option(
        None,
        Constraint(
            lambda value: isinstance(value, int) and value >= 0, "True, False or a count", bool
        ),
        "Refit the earlier layers of the best few too, or of this many. On if dense is given; "
        "without dense it refreshes their normalisation statistics.",
    )
    teacher: nn.Module | None = option(
        None, MODULE, "A network whose outputs are the targets. The data then needs no labels."
    )
    epochs: int | None = option(None, COUNT, "The number of sample sizes in the race.")
    delta: float = option(
        0.05,
        Constraint(
            lambda value: isinstance(value, Real) and 0 < float(value) < 1, "in (0, 1)", float
        ),
        "The fraction of runs in which the race may miss the best by more than the tolerance.",
    )
    tolerance: float = option(
        0.01, NONNEGATIVE, "A relative difference in loss that does not matter."
    )
    radius: float | Sequence[float] | None = option(
        None,
        NONNEGATIVE._replace(allows=_is_radius),
        "The confidence radius of method 'paper', times the square root of the rows.",
    )
    holdout: Any = option(
        "auto",
        Constraint(_is_holdout, "a fraction in [0, 1), data, or 'auto'", None),
        "A fraction of the rows, or separate data, that no fit sees. The figures come from them. "
        "'auto' is a tenth, or more where that is too few to show a drop from dense.",
    )
    memory_mb: float | None = option(
        None,
        NONNEGATIVE,
        "The memory for what is kept between epochs. By default 128, or a quarter of a GPU's.",
    )
    cache: str | os.PathLike[str] | None = option(
        None, DIRECTORY, "A directory in which to keep work, and to resume from."
    )
    backend: Literal["local", "ray"] = option(
        "local",
        accept_choices("local", "ray")._replace(on_command_line=None),
        "'ray' runs on the cluster that you have connected to.",
    )
    workers: int | None = option(
        None, COUNT, "The number of Ray's workers. By default one a GPU or CPU."
    )
    device: torch.device | str | None = option(
        None, TEXT, "Where candidates run and heads are fitted. By default the first candidate's."
    )
    seed: int = option(0, INTEGER, "Fixes the order of the rows, and the hold-out.")
    progress: bool | None = option(
        None, FLAG, "Show a bar. By default on a terminal or in a notebook."
    )

    def __post_init__(self) -> None:
        check_values(self)
        if self.max_drop is not None and self.dense is None:
            raise ValueError("max_drop needs dense, the network to compare with")
        if self.loss is not None and self.task in ("embedding", "causal_lm"):
            raise ValueError(f"task={self.task!r} has its own loss; omit either task or loss")
        if self.device is not None and self.backend != "ray":  # a cluster's need not be here
            _require_usable(self.device)
        if self.radius is not None and self.method != "paper":
            raise ValueError("radius belongs to method='paper'; the race takes delta and tolerance")
        if self.backend == "ray" and find_spec("ray") is None:
            raise ValueError("backend='ray' needs Ray: install l1sel with its extra `ray`")
        if self.workers and self.backend != "ray":
            raise ValueError("workers belongs to backend='ray', or --ray")
        fit_options = [name for name in ("group", "max_nonzero", "pull") if getattr(self, name)]
        if fit_options and self.method == "paper":
            raise ValueError(f"method='paper' fits a plain Lasso, and takes no {fit_options[0]}")
        if self.max_nonzero and len(fit_options) > 1:
            raise ValueError("max_nonzero minimises the loss alone, and takes no pull or group")
        if not self.refit and (fit_options or self.penalty is not None or self.method == "paper"):
            raise ValueError("refit=False keeps every head, and takes no option of a fit")

    def create_config[Config: DataclassInstance](self, config_type: type[Config]) -> Config:
        """Return a stage's config, whose fields are the options with the same names."""
        return config_type(**{each.name: getattr(self, each.name) for each in fields(config_type)})

    @property
    def has_separate_holdout(self) -> bool:
        return self.holdout is not None and not isinstance(self.holdout, Real | str)


def _require_usable(device: torch.device | str) -> None:
    import torch

    try:
        torch.empty(0, device=device)
    except Exception as error:  # torch's kind of error depends on the device
        raise ValueError(f"device {str(device)!r} cannot be used: {error}") from error
