"""A second device on the CPU, which rejects mixed operands as CUDA does and counts its bytes."""

import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# torch accepts this device, and returns tensors on "cpu".
SIMULATED_DEVICE = torch.device("cpu", 1)


class DeviceMemory(TorchDispatchMode):
    """Tracks the storages on SIMULATED_DEVICE, also in backward passes."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak_bytes = weakref.WeakSet(), 0

    def contains(self, x):
        return x.untyped_storage() in self.storages

    def add_tensor(self, x):
        self.storages.add(x.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, sum(each.nbytes() for each in self.storages))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_on_device = any(map(self.contains, tensors))
        if name in ("copy_", "set_"):
            return func(*args, **kwargs)
        if is_on_device and not all(self.contains(x) or not x.ndim for x in tensors):
            raise AssertionError(f"{func} has operands on two devices")
        result = func(*args, **kwargs)
        if is_on_device or kwargs.get("device") == SIMULATED_DEVICE:
            for x in tree_leaves(result):
                if isinstance(x, Tensor):
                    self.add_tensor(x)
        return result


class _DeviceTransfers(TorchFunctionMode):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def get_device(self, x):
        return SIMULATED_DEVICE if self.memory.contains(x) else torch.device("cpu")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == Tensor.device.__get__:
            return self.get_device(args[0])
        if func is Tensor.numpy and self.memory.contains(args[0]):
            raise AssertionError("numpy cannot read a tensor on the device")
        # These two set the device without a dispatch.
        if (func is Tensor.new_tensor and self.memory.contains(args[0])) or (
            func is torch.tensor and kwargs.get("device") == SIMULATED_DEVICE
        ):
            self.memory.add_tensor(result := func(*args, **kwargs))
            return result
        if func not in (Tensor.to, Tensor.cpu):
            return func(*args, **kwargs)
        source = self.get_device(args[0])
        target = source if func is Tensor.to else torch.device("cpu")
        for argument in (*args[1:], *kwargs.values()):
            if isinstance(argument, Tensor | torch.device):
                target = self.get_device(argument) if isinstance(argument, Tensor) else argument
        result = func(*args, **kwargs)
        if target == source:
            # torch copies, since it sees "cpu" as another device than SIMULATED_DEVICE.
            is_unchanged = result.dtype == args[0].dtype and not kwargs.get("copy")
            return args[0] if is_unchanged and "memory_format" not in kwargs else result
        result = result.clone()
        self.memory.storages.discard(result.untyped_storage())
        if target == SIMULATED_DEVICE:
            self.memory.add_tensor(result)
        return result


@contextmanager
def simulate_device():
    """Make SIMULATED_DEVICE a separate device, and yield its `DeviceMemory`."""
    memory, initialize = DeviceMemory(), saved_tensors_hooks.__init__

    def call_hook(hook, argument):
        with _DeviceTransfers(memory):  # torch suspends function modes inside an operation
            return hook(argument)

    def wrap_hooks(context, *hooks):
        initialize(context, *(partial(call_hook, hook) for hook in hooks))

    patch = mock.patch.object(saved_tensors_hooks, "__init__", wrap_hooks)
    with patch, memory, _DeviceTransfers(memory):
        yield memory
