"""Isolates l1sel's computations from the caller's global torch settings."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch

from l1sel.utils.arrays import get_compute_device
from l1sel.utils.openmp import limit_threads_after_fork

_CALLER_DEVICE: ContextVar[torch.device | None] = ContextVar("caller_device", default=None)
# None leaves a flag as it is, where the defaults would turn cuDNN off.
_EXACT_CUDNN_FLAGS = dict.fromkeys(inspect.signature(torch.backends.cudnn.flags).parameters) | {
    "allow_tf32": False,
    "fp32_precision": "ieee",
}


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Disable gradients, autocast, TF32 and the default device. Every public function uses it."""
    with ExitStack() as stack:
        stack.enter_context(limit_threads_after_fork())
        for context in torch.inference_mode(False), torch.no_grad(), _FULL_PRECISION:
            stack.enter_context(context)
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        default = torch.empty(0).device
        if default.type != "cpu":
            stack.callback(_CALLER_DEVICE.reset, _CALLER_DEVICE.set(get_compute_device(default)))
            stack.enter_context(torch.device("cpu"))
        yield


def use_caller_device() -> AbstractContextManager[object]:
    """Restore the caller's default device for user code, such as a forward pass."""
    return _CALLER_DEVICE.get() or nullcontext()


class _FullPrecision:
    """A reference-counted context: float32 precision is global, so the last exit restores it."""

    def __init__(self) -> None:
        self._lock, self._reference_count = threading.Lock(), 0
        self._settings = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._reference_count += 1
            if self._reference_count == 1:
                self._settings.enter_context(_use_full_precision())

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._settings.close()


@contextmanager
def _use_full_precision() -> Iterator[None]:
    """Turn off TF32 and bfloat16 in float32 products, convolutions and recurrent layers.

    torch has an older and a newer interface for this. The older one raises RuntimeError when it is
    read while the two disagree, and models do read it, so both are set.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    products = backends.cuda.matmul, mkldnn.matmul
    with ExitStack() as stack:

        def restore_on_exit(setting: Any) -> None:
            stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)

        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                for setting in products:
                    restore_on_exit(setting)
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.enter_context(cudnn.flags(**_EXACT_CUDNN_FLAGS))
        # Parents come first, so a setting that only inherits its value is never written to.
        parents = backends, cudnn, mkldnn
        for setting in *parents, *products, cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn:
            if setting.fp32_precision != "ieee":
                restore_on_exit(setting)
                setting.fp32_precision = "ieee"
        yield


_FULL_PRECISION = _FullPrecision()
