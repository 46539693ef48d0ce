"""Two fake GPUs that compute real values, reject mixed devices as CUDA does, and record each host-device sync.

Their tensors are plain `Tensor`s, so `.to()`, accelerate and the library need no special handling. Each has an
unallocated storage, which refers to the CPU storage with its values. They do not emulate autocast, a backward pass,
pinned memory, Triton, NCCL or a GPU's rounding.
"""

import inspect
import os
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.ranks import run_on_ranks

aten = torch.ops.aten
_DEVICE_TYPE = "gpu"
_CPU = torch.device("cpu")
_SKIPPED_FRAME_PREFIXES = (str(Path(torch.__file__).parent) + os.sep, inspect.getfile(warnings.catch_warnings.__init__))
_COPY_OPS = (aten.copy_, aten._to_copy)
_INDEX_OPS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def run_on_fake_gpus(function, *arguments):
    """Return `function(gpus, *arguments)`, run in a new process since a backend cannot be unregistered."""
    return run_on_ranks(1, _run_with_backend, function, arguments, init=False)[0]


def _run_with_backend(function, arguments):
    backend_registration._setup_privateuseone_for_python_backend(_DEVICE_TYPE, _Backend())
    torch._C._set_only_lift_cpu_tensors(True)  # otherwise torch.tensor(..., device=) bypasses the dispatch mode
    torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and there is no allocator
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == _DEVICE_TYPE)
    with FakeGpuMode() as gpus:
        return function(gpus, *arguments)


class _Backend:
    """The interface that torch requires of `torch.gpu`."""

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return len(FakeGpuMode.devices)

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    # Random numbers come from the CPU's generator, so there is no state to keep.
    def manual_seed_all(self, seed):
        pass

    def get_rng_state(self, device):
        pass

    def set_rng_state(self, state, device):
        pass


class _WrapperTensor(Tensor):
    """Only a subclass can be created on a device that has no allocator."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def _create_device_tensor(values, device):
    wrapper = Tensor._make_wrapper_subclass(
        _WrapperTensor, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=device
    )
    with torch._C._DisableTorchDispatch():
        tensor = Tensor._make_subclass(Tensor, wrapper)
    # On the storage, so that it follows `.data` and `nn.Parameter`.
    tensor.untyped_storage().values = values.untyped_storage()
    return tensor


def _get_cpu_view(tensor):
    storage = tensor.untyped_storage().values
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _collect_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _resolve_devices(func, args, kwargs):
    """Return the source and target devices of an operation. Raise where CUDA would."""
    if func.overloadpacket is aten.copy_:
        return args[1].device, args[0].device
    # CPU scalars and CPU indices are compatible with any device.
    operands = _collect_tensors(args, kwargs)
    if func.overloadpacket in _INDEX_OPS:
        operands = [
            args[0],
            *(index for index in _collect_tensors(args[1]) if not index.is_cpu),
            *_collect_tensors(args[2:]),
        ]
    devices = {tensor.device for tensor in operands if tensor.ndim or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {sorted(map(str, devices))}")
    source = devices.pop() if devices else _CPU
    target = kwargs.get("device") or source
    return source, torch.device(_DEVICE_TYPE, target.index or 0) if target.type == _DEVICE_TYPE else target


def _is_synchronizing(func, args, kwargs, source, target):
    """Whether CUDA would block the host until the queued work completes."""
    if func.overloadpacket in _COPY_OPS:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        # A host-to-device copy blocks unless `non_blocking`. A device-to-host copy needs a sync before it is read.
        return target == _CPU or (source == _CPU and not non_blocking)
    if func.overloadpacket in _INDEX_OPS:
        return any(index.is_cpu or index.dtype == torch.bool for index in _collect_tensors(args[1]))
    if func is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return bool(_DATA_DEPENDENT_TAGS & set(func.tags))


def get_sync_location():
    """Return the file and line that called the current operation. Call it from a hook that torch runs."""
    frame = sys._getframe(2)
    # A function mode only forwards the calls of other code.
    while frame.f_code.co_filename.startswith(_SKIPPED_FRAME_PREFIXES) or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _run_op(func, args, kwargs):
    if func is aten.mm.dtype:  # this overload has no CPU kernel
        left, right, dtype = args
        if left.dtype != right.dtype:
            raise RuntimeError(f"Expected both matrices to have the same dtype, but got {left.dtype} and {right.dtype}")
        return left.to(dtype) @ right.to(dtype)
    return func(*args, **kwargs)


class FakeGpuMode(TorchDispatchMode):
    """Runs each operation on the CPU, and returns its results on the device that CUDA would use."""

    devices = (f"{_DEVICE_TYPE}:0", f"{_DEVICE_TYPE}:1")

    def __init__(self):
        super().__init__()
        self._sync_locations = []

    @contextmanager
    def record_syncs(self):
        """Yield a list that, on exit, contains the file and line of each host-device sync in the block."""
        locations, start = [], len(self._sync_locations)
        yield locations
        locations += self._sync_locations[start:]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        source, target = _resolve_devices(func, args, kwargs)
        if _DEVICE_TYPE not in (source.type, target.type):
            return func(*args, **kwargs)
        if _is_synchronizing(func, args, kwargs, source, target):
            self._sync_locations.append(get_sync_location())
        input_tensors = {}

        def unwrap_tensor(tensor):
            values = _get_cpu_view(tensor) if tensor.device.type == _DEVICE_TYPE else tensor
            input_tensors[id(values)] = tensor
            return values

        def wrap_tensor(values):
            if id(values) not in input_tensors:
                return _create_device_tensor(values, target) if target.type == _DEVICE_TYPE else values
            if input_tensors[id(values)].shape != values.shape:
                raise NotImplementedError(f"{func} changes a shape in place")
            return input_tensors[id(values)]

        args, kwargs = tree_map_only(Tensor, unwrap_tensor, (args, kwargs))
        if "device" in kwargs and target.type == _DEVICE_TYPE:
            kwargs["device"] = _CPU
        return tree_map_only(Tensor, wrap_tensor, _run_op(func, args, kwargs))
