"""Inspects the Python code that called torch. This is the only module that reads bytecode.

Each of the three checks separates code that docs/unused.md supports from code that it rejects.
Both make the same torch calls and raise the same types, so no rule on those could replace it.
"""

import dis
import sys
from types import FrameType

from l1sel.models.adapters.huggingface.masks import MASK_DISPATCH_MODULES

# Their branches only validate the input, or choose between kernels with equal results.
TRUSTED_MODULES = ("torch.nn.modules.", *MASK_DISPATCH_MODULES)
# Besides l1sel.graph, these lie between a model's code and the recorder.
DISPATCH_MODULES = ("torch._tensor", "torch.overrides", "torch.functional")


def get_caller() -> FrameType:
    """Return the frame that called the torch function being recorded."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__", "")
        if module not in DISPATCH_MODULES and not module.startswith("l1sel.graph."):
            break
        frame = frame.f_back
    return frame


def is_trusted(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(TRUSTED_MODULES)


def is_explicit_raise(error: Exception) -> bool:
    """Tell a `raise` or `assert` from a failure on this input alone, such as `a, b = x.shape`."""
    traceback = error.__traceback__
    assert traceback is not None
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    return dis.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"


def is_unpacking(frame: FrameType) -> bool:
    """Tell `q, k, v = x.unbind()`, which fixes the count, from `for row in x.unbind()`."""
    following = (i.opname for i in dis.get_instructions(frame.f_code) if i.offset > frame.f_lasti)
    return next((name for name in following if name != "CALL"), None) == "UNPACK_SEQUENCE"


def calls_torch_assert(frame: FrameType) -> bool:
    """Tell the message in `torch._assert(valid, f"{size}")` from the key in `heads[f"{size}"]`."""
    return "_assert" in frame.f_code.co_names
