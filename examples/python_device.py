"""A PyTorch device named `mydev`, set up from Python. It computes with NumPy, in host memory.

    opconform ops examples/python_device.py --device mydev --reference cpu

MYDEV_FAULTS switches on faults, from the comma-separated names in `FAULTS` or `all`. With
MYDEV_FALLBACK=1, an operator that has no kernel here runs on the CPU.
"""

import ctypes
import os

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

FAULTS = ("strides", "formula", "gradient", "promotion", "unwritten", "overflow")
DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_setup_privateuseone_for_python_backend("mydev")
aten, device = torch.ops.aten, torch.device("mydev:0")
library = torch.library.Library("aten", "IMPL", "PrivateUse1")
fault_names = os.environ.get("MYDEV_FAULTS", "").split(",")
faults = set(FAULTS if "all" in fault_names else fault_names)


def register_kernel(name):
    def register(kernel):
        library.impl(name, np.errstate(all="ignore")(kernel))
        return kernel

    return register


def set_memory(tensor, owner, offset, size, stride):
    """Make `tensor` view the memory of the storage `owner`, which is of the other device."""
    create_storage = torch._C._construct_storage_from_data_pointer
    storage = create_storage(owner.data_ptr(), tensor.device, owner.nbytes())
    storage.owner = owner
    set_storage = aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(CPU_KEYS, tensor, storage, offset, size, stride)


def map_to_host(tensor):
    """Return a CPU tensor on the memory of `tensor`."""
    if tensor.is_cpu:
        return tensor
    storage, host = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype)
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return set_memory(host, storage, *geometry)


def map_to_numpy(tensor):
    return map_to_host(tensor).numpy()


def create_result(values, dtype):
    result = allocate(np.shape(values), dtype=dtype)
    map_to_numpy(result)[...] = values
    return result


# Memory and views. The CPU's kernels for views change only metadata, so they serve any device.


@register_kernel("empty_strided")
def allocate_strided(size, stride, *, dtype=None, layout=None, device=None, pin_memory=None):
    host = torch.empty_strided(size, stride, dtype=dtype, layout=layout)
    torch._check(host.dtype in DTYPES, lambda: f"mydev has no {host.dtype}")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return set_memory(tensor, host.untyped_storage(), 0, size, stride)


@register_kernel("empty.memory_format")
def allocate(size, *, dtype=None, layout=None, device=None, pin_memory=None, memory_format=None):
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return allocate_strided(size, stride, dtype=dtype, layout=layout)


@register_kernel("_copy_from")
def copy_values(self, dst, non_blocking=False):
    map_to_host(dst).copy_(map_to_host(self))
    return dst


@register_kernel("as_strided")
def create_strided_view(self, size, stride, storage_offset=None):
    return aten.as_strided.default.redispatch(CPU_KEYS, self, size, stride, storage_offset)


@register_kernel("view")
def create_view(self, size):
    return aten.view.default.redispatch(CPU_KEYS, self, size)


# Arithmetic.


@register_kernel("abs")
def compute_abs(self):
    torch._check(self.dtype != torch.bool)
    if "strides" in faults:  # reads consecutive elements, as from a data pointer
        strides = torch.empty(self.shape, device="meta").stride()
        self = self.as_strided(self.shape, strides)
    return create_result(np.abs(map_to_numpy(self)), self.dtype)


@register_kernel("sigmoid")
def compute_sigmoid(self):
    torch._check(self.is_floating_point())
    return create_result(1 / (1 + np.exp(-map_to_numpy(self))), self.dtype)


@register_kernel("sigmoid_backward")
def compute_sigmoid_backward(grad_output, output):
    torch._check(output.is_floating_point() and grad_output.dtype == output.dtype)
    values = map_to_numpy(output)
    slope = values if "gradient" in faults else (1 - values) * values
    return create_result(map_to_numpy(grad_output) * slope, output.dtype)


@register_kernel("hardsigmoid")
def compute_hardsigmoid(self):
    torch._check(self.is_floating_point())
    divisor = 5 if "formula" in faults else 6  # other frameworks use a slope of 0.2
    return create_result(np.clip(map_to_numpy(self) / divisor + 0.5, 0, 1), self.dtype)


@register_kernel("maximum")
def compute_maximum(self, other):
    dtype = self.dtype if "promotion" in faults else torch.result_type(self, other)
    operands = (map_to_numpy(operand.to(dtype)) for operand in (self, other))
    return create_result(np.maximum(*operands), dtype)


@register_kernel("tril")
def compute_tril(self, diagonal=0):
    torch._check(self.dim() >= 2)
    result = allocate(self.shape, dtype=self.dtype)
    if "unwritten" not in faults:
        map_to_numpy(result)[...] = 0
    rows, columns = np.indices(self.shape[-2:], sparse=True)
    np.copyto(map_to_numpy(result), map_to_numpy(self), where=columns - rows <= diagonal)
    return result


@register_kernel("neg_")
def negate_in_place(self):
    torch._check(self.dtype != torch.bool)
    map_to_numpy(self)[...] *= -1
    if "overflow" in faults and self.numel() % 2 and self.is_contiguous():  # writes pairs
        ctypes.memset(self.data_ptr() + self.nbytes, 0, self.itemsize)
    return self


@register_kernel("bernoulli")
def sample_bernoulli(self, *, generator=None):
    probabilities = map_to_numpy(self)
    torch._check(bool(((probabilities >= 0) & (probabilities <= 1)).all()))
    random = np.random.default_rng(torch.randint(2**31, ()).item())  # follows torch.manual_seed
    return create_result(random.random(self.shape) < probabilities, self.dtype)


def run_on_cpu(operator, *args, **kwargs):
    parameters = {parameter.name: parameter.alias_info for parameter in operator._schema.arguments}
    if any(alias and not alias.is_write for alias in parameters.values()):
        raise NotImplementedError(f"the fallback of mydev cannot make a view: {operator}")
    arguments = dict(zip(parameters, args, strict=False)) | kwargs
    copies = tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments)
    copies = tree_map_only(torch.device, lambda _: torch.device("cpu"), copies)
    results, originals = operator(**copies), {}
    for name in filter(parameters.get, arguments):  # those that it has written
        for tensor, copy in zip(
            tree_leaves(arguments[name]), tree_leaves(copies[name]), strict=True
        ):
            if torch.is_tensor(tensor):
                if tensor.shape != copy.shape:
                    set_memory(tensor, copy.untyped_storage(), 0, copy.shape, copy.stride())
                originals[id(copy)] = tensor.copy_(copy)

    def move_result(result):
        return originals[id(result)] if id(result) in originals else result.to(device)

    return tree_map_only(torch.Tensor, move_result, results)


if os.environ.get("MYDEV_FALLBACK") == "1":
    fallback_library = torch.library.Library("_", "IMPL")
    fallback_library.fallback(run_on_cpu, "PrivateUse1")
