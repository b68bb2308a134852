"""Plain PyTorch helpers. The backend calls them, and reproducers contain copies of them."""

import contextlib
import ctypes
import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from operator import mul
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def find_mallopt() -> Any:
    """Return glibc's `mallopt`. Only a versioned lookup finds that of its heap check."""
    libc = ctypes.CDLL(None)
    for version in (b"GLIBC_2.2.5", b"GLIBC_2.17") if hasattr(libc, "dlvsym") else ():
        libc.dlvsym.restype = ctypes.c_void_p
        if address := libc.dlvsym(None, b"mallopt", version):
            return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)(address)
    return getattr(libc, "mallopt", None)


MALLOPT = find_mallopt()
M_PERTURB = -6  # the parameter of glibc's mallopt that sets the fill byte
REDZONE_BYTES = 512
MODULE_SEED = 2**20  # no call runs under this seed


def shares_memory(left: Any, right: Any) -> bool:
    if left.layout is not torch.strided or right.layout is not torch.strided:
        return left is right
    if torch._C._is_alias_of(left, right):
        return True
    first, second = left.untyped_storage(), right.untyped_storage()
    device = first.device  # that of a fake tensor is meta
    if device != second.device or device.type not in ("cpu", "cuda"):  # no addresses
        return False
    # A tensor made from a raw pointer has a storage of its own.
    first_start, second_start = first.data_ptr(), second.data_ptr()
    overlap_end = min(first_start + first.nbytes(), second_start + second.nbytes())
    return bool(0 < max(first_start, second_start) < overlap_end)


@contextlib.contextmanager
def poison_allocations(poison: int) -> Iterator[None]:
    """Fill new memory with the byte `poison`. Unless it is 0, `torch.empty` gives NaN."""
    if MALLOPT:
        # glibc fills with the complement of the low byte, and takes a value of 0 to mean off.
        MALLOPT(M_PERTURB, 0x100 if poison == 0xFF else poison ^ 0xFF)
    torch._C._set_deterministic_algorithms(poison != 0, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        if MALLOPT:
            MALLOPT(M_PERTURB, 0xFF)


@contextlib.contextmanager
def keep_pages_untouched() -> Iterator[None]:
    """Stop glibc from filling new memory, which would commit all of a large allocation."""
    if MALLOPT:
        MALLOPT(M_PERTURB, 0)
    try:
        yield
    finally:
        if MALLOPT:
            MALLOPT(M_PERTURB, 0xFF)


def repeat_like(small: Any, large: Any) -> Any:
    """Repeat each tensor in `small` to the sizes of its counterpart in `large`."""

    def repeat_tensor(tensor: Any, model: Any) -> Any:
        if not (torch.is_tensor(tensor) and tensor.numel() > 1):
            return tensor
        return tensor.repeat(
            [new // old for new, old in zip(model.shape, tensor.shape, strict=True)]
        )

    return torch.utils._pytree.tree_map(repeat_tensor, small, large)


def set_sliced_storage(tensor: Any, buffer: Any, size: int, *geometry: Any) -> Any:
    """Make `tensor` view the `size` bytes after the first redzone of `buffer`.

    `geometry` has its sizes, strides and offset. The CPU's kernel serves any device.
    """
    storage = buffer.untyped_storage()[REDZONE_BYTES : REDZONE_BYTES + size]
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    dispatch_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return set_storage.redispatch(dispatch_keys, tensor, storage, geometry[2], *geometry[:2])


def read_redzones(buffer: Any, size: int) -> Any:
    image = buffer.cpu().view(torch.uint8)
    return torch.cat([image[:REDZONE_BYTES], image[REDZONE_BYTES + size :]])


class RedzoneMode(TorchDispatchMode):  # type: ignore[misc]
    """Surrounds each tensor that a kernel allocates with redzones of the byte `poison`."""

    def __init__(self, poison: int) -> None:
        super().__init__()
        self.poison = poison
        self.allocations: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = op(*args, **kwargs or {})
        is_allocation = re.fullmatch(
            r"aten::(new_)?(empty|zeros|ones|full|clone)(_like|_strided)?", op._schema.name
        )
        if (
            not is_allocation
            or op._schema.is_mutable
            or tensor.layout is not torch.strided
            or not tensor.numel()
            or tensor.is_meta
        ):
            return tensor
        size = tensor.untyped_storage().nbytes()
        image = torch.full((2 * REDZONE_BYTES + 2 * size,), self.poison, dtype=torch.uint8)
        buffer = image.view(tensor.dtype).to(tensor.device)
        if tensor.is_cpu:
            image.untyped_storage()[REDZONE_BYTES:][:size].copy_(tensor.untyped_storage())
        elif "empty" not in op._schema.name:
            geometry = tensor.shape, tensor.stride(), 0
            set_sliced_storage(tensor.new_empty(0), buffer, size, *geometry).copy_(tensor)
        description = f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.")
        self.allocations.append((description, buffer, size, read_redzones(buffer, size)))
        return set_sliced_storage(tensor, buffer, size, tensor.shape, tensor.stride(), 0)

    def call_kernel(self, op: Any, dispatch_key: str, *args: Any, **kwargs: Any) -> Any:
        """Call the kernel of `op` for `dispatch_key`, so that this mode stays active in it."""
        dispatch_keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key))
        with self:
            if isinstance(op, torch._ops.OpOverload):
                return op.redispatch(dispatch_keys, *args, **kwargs)
            return op(*args, **kwargs)

    def find_overflow(self) -> str:
        """Describe the first allocation whose redzones changed, or return an empty string."""
        for description, buffer, size, redzones in self.allocations:
            if not read_redzones(buffer, size).equal(redzones):
                return str(description)
        return ""


def format_weight_name(name: str) -> str:
    """Return the keyword under which `wrap_module` takes the parameter `name` of its module."""
    return f"self_{name.replace('.', '_')}"


def wrap_module(module_class: Any, constructor_names: dict[str, str]) -> Callable[..., Any]:
    """Return a function that builds and calls a module. Keywords give its options and weights."""

    def call_module(*args: Any, **kwargs: Any) -> Any:
        options = {
            name: kwargs.pop(key) for key, name in constructor_names.items() if key in kwargs
        }
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(MODULE_SEED)
            module = module_class(**options).train(kwargs.pop(format_weight_name("training"), True))
        for tensor in filter(torch.is_tensor, torch.utils._pytree.tree_leaves([args, kwargs])):
            if tensor.is_floating_point():
                module.to(tensor.device, tensor.dtype)
                break
        parameters = dict(module.named_parameters())
        keys = {format_weight_name(name): name for name in parameters}
        given = [key for key in kwargs if key.startswith(format_weight_name(""))]
        if not keys.keys() >= set(given):  # a reference may name them differently
            keys = dict(zip(given, parameters, strict=True))
        weights = {keys[key]: kwargs.pop(key) for key in given}
        for name, weight in weights.items():
            assert weight.shape == parameters[name].shape, (
                f"{name} must be {parameters[name].shape}"
            )
        return torch.func.functional_call(module, weights, args, kwargs)

    return call_module


def make_strided(values: Any, strides: Any, offset: int = 0) -> Any:
    """Copy `values` to a tensor with `strides` and a storage `offset`."""
    length = offset + 2 * values.numel() + sum(map(mul, values.shape, strides))
    buffer = torch.zeros(length, dtype=values.dtype)
    unique = tuple(slice(None) if stride else slice(1) for stride in strides)
    buffer.as_strided(values.shape, strides, offset)[unique] = values.cpu()[unique]
    return buffer.to(values.device).as_strided(values.shape, strides, offset)


def add_redzones(values: Any, poison: int, strides: Any = None, offset: int = 0) -> Any:
    """Copy `values` to memory in which every byte around and between them is `poison`."""
    strides = strides or values.contiguous().stride()
    length = 2 * REDZONE_BYTES + 16 * (
        offset + values.numel() + sum(map(mul, values.shape, strides))
    )
    buffer = torch.full((length,), poison, dtype=torch.uint8)
    tensor = torch.empty(0, dtype=values.dtype).set_(
        buffer.untyped_storage()[REDZONE_BYTES:], offset, values.shape, strides
    )
    unique_elements = tuple(slice(None) if stride else slice(1) for stride in strides)
    tensor[unique_elements] = values.cpu()[unique_elements]
    if not values.is_cpu:
        buffer = buffer.view(values.dtype).to(values.device)
        tensor = buffer.as_strided(values.shape, strides, REDZONE_BYTES // values.itemsize + offset)
    tensor.buffer = buffer
    return tensor


def assert_redzones_intact(*tensors: Any, poison: int) -> None:
    """Check `tensors` from `add_redzones`. This overwrites their elements with `poison`."""
    for tensor in tensors:
        buffer = tensor.buffer.cpu()
        if not tensor.is_cpu:
            tensor = buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        unique_elements = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor[unique_elements].unsqueeze(-1).view(torch.uint8).fill_(poison)
        assert (buffer.view(torch.uint8) == poison).all(), "out-of-bounds write near an argument"


def assert_close_on_cpu(actual: Any, expected: Any, **options: Any) -> None:
    values = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (actual, expected))
    torch.testing.assert_close(*values, **options)


def call_or_exit(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the result of `op`, or exit with status 0 if it rejects the arguments."""
    torch.manual_seed(0)
    try:
        return op(*args, **kwargs)
    except (AttributeError, NameError):
        raise
    except Exception as error:
        print("the operator rejected the call, which is allowed:", error)
        sys.exit(0)


def call_and_collect_tensors(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the result of `op`, followed by its tensor arguments, which it may have written."""
    arguments = torch.utils._pytree.tree_leaves([args, kwargs])
    return [call_or_exit(op, *args, **kwargs), *filter(torch.is_tensor, arguments)]


def run_in_new_process(function: Callable[[], Any]) -> Any:
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            with os.fdopen(writer, "wb") as pipe:
                pickle.dump(function(), pipe)
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        return pickle.load(pipe)


def run_in_new_interpreter(function: Callable[[], Any]) -> Any:
    """Evaluate `function` in a rerun of this reproducer. A fork would lose imported threads."""
    # LINE tells the rerun which call of this function to evaluate. It skips the others.
    line = str(sys._getframe(1).f_lineno)
    if os.environ.get("LINE") == line:
        with open(os.environ["RESULT"], "wb") as file:  # noqa: PTH123
            pickle.dump(function(), file)
        os._exit(0)
    if "LINE" in os.environ:
        return None
    with tempfile.NamedTemporaryFile() as result:
        environment = os.environ | {"LINE": line, "RESULT": result.name}
        subprocess.run([sys.executable, *sys.orig_argv[1:]], env=environment, check=True)
        return pickle.load(result)


def assert_same_metadata(real_results: Any, fake_results: Any) -> None:
    flatten = torch.utils._pytree.tree_leaves
    for real, fake in zip(flatten(real_results), flatten(fake_results), strict=True):
        assert torch.is_tensor(real) == torch.is_tensor(fake), (real, fake)
        if not torch.is_tensor(real):
            continue
        pairs = [
            (real.dtype, fake.dtype),
            (real.device.type, fake.device.type),
            (real.dim(), fake.dim()),
            (real.is_conj(), fake.is_conj()),
            (real.is_neg(), fake.is_neg()),
            *zip(real.shape, fake.shape, strict=False),
        ]
        if real.numel():
            pairs.append((real.storage_offset(), fake.storage_offset()))
            stride_pairs = zip(real.stride(), fake.stride(), strict=False)
            for size, strides in zip(real.shape, stride_pairs, strict=False):
                if size > 1:
                    pairs.append(strides)
        real_metadata, fake_metadata = (
            (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
            for tensor in (real, fake)
        )
        message = f"real: {real_metadata}; fake: {fake_metadata}"
        for expected, actual in pairs:
            value = actual.node.hint if isinstance(actual, torch.SymInt) else actual
            assert value is None or value == expected, message


def assert_same_aliases(real: Any, real_inputs: Any, fake: Any, fake_inputs: Any) -> None:
    def list_aliases(results: Any, inputs: Any) -> Any:
        outputs = [*filter(torch.is_tensor, torch.utils._pytree.tree_leaves(results))]
        return [
            [(shares_memory(output, other), output is other) for other in (*inputs, *outputs)]
            for output in outputs
        ]

    expected, actual = list_aliases(real, real_inputs), list_aliases(fake, fake_inputs)
    assert expected == actual, f"(shares memory, is identical) for real: {expected}; fake: {actual}"


def run_with_backward(function: Any, inputs: list[Any]) -> Any:
    """Return the results of `function(inputs)`, and the gradients of the inputs that need one."""
    torch.manual_seed(0)
    results = function(inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    values = torch.utils._pytree.tree_leaves(results)
    outputs = [value for value in values if getattr(value, "requires_grad", False)]
    if not (leaves and outputs):
        return results, []
    weights = [
        torch.arange(output.numel()).cos().reshape(output.shape).to(output) for output in outputs
    ]
    gradients = torch.autograd.grad(
        outputs, leaves, weights, allow_unused=True, materialize_grads=True
    )
    return results, gradients


def trace_function(function: Any) -> Any:
    """Trace `function` and its backward with symbolic sizes, as `torch.compile` does."""
    compiler = importlib.import_module("functorch.compile")
    return compiler.aot_function(
        function, compiler.nop, dynamic=True, keep_inference_input_mutations=True
    )


def record_kernel_events(call: Callable[[], Any], event_name: str) -> list[Any]:
    """Return the variables and the result of user functions at each "call" or "return" event."""
    events = []

    def record_event(frame: Any, event: str, result: Any) -> None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if event == event_name and package not in ("torch", "__main__", *sys.stdlib_module_names):
            events.append((dict(frame.f_locals), result))

    sys.setprofile(record_event)
    with contextlib.suppress(Exception):
        call()
    sys.setprofile(None)
    return events


def run_backward(results: list[Any], weights: dict[int, Any]) -> dict[int, Any]:
    """Backpropagate `weights`, or ones if it is empty. Return those used, by result index."""
    upstream = {
        index: weights[index] if weights else torch.ones_like(result)
        for index, result in enumerate(results)
        if getattr(result, "requires_grad", False) and (index in weights or not weights)
    }
    torch.autograd.backward([results[index] for index in upstream], [*upstream.values()])
    return upstream


def assert_derivative(
    compute_results: Any, upstream: Any, tensor: Any, direction: Any, step: float, tolerance: float
) -> None:
    """Compare `tensor.grad` along `direction` with a central difference of `compute_results`."""

    def compute_loss(shift: Any) -> Any:
        results = compute_results(shift.to(tensor.dtype))
        return sum((results[i].cpu().double() * upstream[i].cpu()).sum() for i in upstream)

    direction = direction.cpu()
    change = compute_loss(step * direction) - compute_loss(-step * direction)
    numerical = change.item() / (2 * step)
    analytical = 0 if tensor.grad is None else (tensor.grad.cpu() * direction).sum().item()
    message = f"the derivative is {numerical} by finite differences, and {analytical} by autograd"
    assert abs(analytical - numerical) <= tolerance, message
