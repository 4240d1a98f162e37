"""A fake GPU that computes on the CPU, and rejects the device mismatches that CUDA rejects."""

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FAKE_GPU = torch.device("cpu", 1)
# CUDA accepts these operations with a second tensor on the host.
CROSS_DEVICE_OPERATIONS = {
    "__getitem__",
    "__setitem__",
    "copy_",
    "_has_compatible_shallow_copy_type",
    "__set__",
}


def _get_storage(tensor):
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor.untyped_storage()


def _is_on_gpu(tensor):
    return getattr(_get_storage(tensor), "is_on_gpu", False)


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class FakeGpuMode(TorchFunctionMode):
    """Tracks which tensors are on `FAKE_GPU`, and counts the operations on them."""

    operation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        tensors = _list_tensors((args, kwargs))
        gpu_flags = [_is_on_gpu(tensor) for tensor in tensors]
        result = function(*args, **kwargs)
        if isinstance(result, torch.device):
            return FAKE_GPU if any(gpu_flags) else result
        devices = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is torch.device]
        if name in ("to", "cpu") or devices:
            is_on_gpu = devices[0] == FAKE_GPU if devices else name == "to" and gpu_flags[-1]
            if tensors and result is tensors[0] and is_on_gpu != gpu_flags[0]:
                result = result.clone()
        elif name in CROSS_DEVICE_OPERATIONS:
            is_on_gpu = gpu_flags[0]
            assert is_on_gpu or name not in ("__getitem__", "__setitem__") or not any(gpu_flags), (
                name
            )
        else:
            is_on_gpu = any(gpu_flags)
            host_tensors = [
                tensor
                for tensor, flag in zip(tensors, gpu_flags, strict=True)
                if tensor.ndim and not flag
            ]
            assert not is_on_gpu or not host_tensors, f"{name} mixes GPU and host tensors"
            assert not is_on_gpu or name not in ("numpy", "__array__"), (
                "numpy cannot read a GPU tensor"
            )
        FakeGpuMode.operation_count += is_on_gpu
        for tensor in _list_tensors(result) if is_on_gpu else ():
            _get_storage(tensor).is_on_gpu = True
        return result
