"""Splits torch's fused attention call, so that its four projections are separate steps."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from l1sel.graph.graph import Step, Value, map_arguments
from l1sel.models.multihead_attention import project_input

PROJECTION_NAMES = ("query", "key", "value")


def split_attention(step: Step) -> Iterator[Step]:
    """Yield the five steps of an attention call, or any other `step` unchanged."""
    if step.function is not functional.multi_head_attention_forward:
        yield step
        return
    arguments = inspect.signature(step.function).bind(*step.args, **step.kwargs).arguments
    packed = not arguments.pop("use_separate_proj_weight", False)
    stacked_weight, bias = arguments.pop("in_proj_weight"), arguments.pop("in_proj_bias")
    for part, name in enumerate(PROJECTION_NAMES):
        separate_weight = arguments.pop(f"{name[0]}_proj_weight", None)
        x, weight = arguments[name], stacked_weight if packed else separate_weight
        arguments[name] = Value((*x.shape[:-1], arguments["embed_dim_to_check"]))
        yield _build_step(project_input, (x, weight, bias, part, packed), {}, [arguments[name]])
    output, *attention = step.results
    context = Value(output.shape)
    output_args = context, arguments.pop("out_proj_weight"), arguments.pop("out_proj_bias")
    yield _build_step(attend_projected, (), arguments, [context, *attention])
    yield _build_step(functional.linear, output_args, {}, [output])


def attend_projected(**arguments: Any) -> Any:
    """Run attention on projected inputs, without the output projection."""
    query = arguments["query"]
    identity = torch.eye(query.shape[-1], dtype=query.dtype, device=query.device)
    weights = dict.fromkeys([f"{name}_proj_weight" for name in ("q", "k", "v", "out")], identity)
    omitted = dict.fromkeys(["in_proj_weight", "in_proj_bias", "out_proj_bias"])
    arguments |= {**weights, **omitted, "use_separate_proj_weight": True}
    return functional.multi_head_attention_forward(**arguments)


def _build_step(function: Any, args: Any, kwargs: dict[str, Any], results: list[Value]) -> Step:
    operands: list[Value] = []
    map_arguments((args, kwargs), Value, operands.append)
    return Step(function, args, kwargs, operands, results)
