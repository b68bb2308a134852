"""The contract of an operator backend. The backend reports, and the rules decide."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct
from numpy.typing import NDArray

from opconform.fuzz.operators.calls import Call, LayoutKind, OperatorSchema, Slot
from opconform.reference_impl.tensor.layout import Ints
from opconform.reports.marks import Marks

# A multiple of every alignment that an allocator promises.
REDZONE_BYTES = 512


class GuardedBuffer(Struct, frozen=True):
    """A tensor argument. `image` is `REDZONE_BYTES` of redzone, the storage, and more redzone.

    `strides` and `offset` count elements, and `offset` is relative to the start of the storage.
    """

    dtype: str
    sizes: Ints
    strides: Ints
    offset: int
    image: bytes
    storage_bytes: int
    storage_slot: Slot | None = None
    """The earlier argument whose storage this tensor views. `image` is then that argument's."""


CallInputs = Mapping[Slot, GuardedBuffer]
GuardSide = Literal["before", "after"]


class PageAccess(Struct, frozen=True):
    """A read or a write of a guard page next to the tensor in `slot`."""

    slot: Slot
    is_after: bool


class KernelError(Struct, frozen=True):
    """A memory error that an interpreter has observed at one statement of a kernel."""

    kind: Literal["load", "store", "uninitialized", "race", "grid"]
    """An out-of-bounds load or store, a use of unwritten memory, a conflict between the programs
    of one launch, or a grid that no device launches."""
    kernel: str
    file: str
    line: int
    source: str
    """The text of that line."""
    description: str
    """What happened, such as `a load 4 elements past the end of x_ptr (float32[3, 5])`."""
    marks: Marks = ()
    """For a load or a store, the tensor with the offsets that are outside it."""


class OutputPlan(Struct, frozen=True):
    """An out tensor, for an operator with `has_planned_outputs`."""

    slot: tuple[int, int]
    """That of the result which it holds."""
    dtype: str
    sizes: Ints
    """Its initial sizes, which also give its capacity."""
    dim_order: Ints
    is_static: bool = False
    """The kernel cannot resize it."""


class ExecutionConfig(Struct, frozen=True):
    """Options for one call. A backend ignores those that it cannot implement."""

    allocation_poison: int = 0
    """The byte with which to fill newly allocated memory."""
    guards_allocations: bool = False
    """Put redzones around the tensors that the kernel allocates."""
    zeroes_allocations: bool = False
    """Fill new memory with 0, even on a device where that is expensive."""
    traces_coverage: bool = False
    """Trace the instructions of a Python kernel."""
    seed: int = 0
    detects_random: bool = False
    """Set `used_random_generator` for every generator, not only the default one."""
    guard_pages: Literal["around", "before", "after"] | None = None
    """Put guard pages around each `image`, or directly before or after each storage.

    With the last two, only `rejection` and `page_access` of the result are read.
    """
    outputs: tuple[OutputPlan, ...] | None = None
    """The out tensors, in place of those that the backend would plan."""


class Rejection(Struct, frozen=True):
    """The error with which the runtime rejected a call."""

    message: str
    stage: Literal["kernel", "binding", "results"] = "kernel"
    """Whether the kernel raised, was never entered, or returned what the runtime rejected."""
    is_deliberate: bool = True
    """False if a statement of a Python kernel other than a check raised the error."""
    is_accidental: bool = False
    """That statement misused a Python object, and no library rejected the input."""
    defect: str = ""
    """The type of the error, if no correct code raises it to reject an input."""
    is_not_implemented: bool = False
    is_from_specification: bool = False
    """The specification rejected the call, so no out tensors were planned and no kernel ran."""
    abort_site: str = ""
    """The site of the assertion that rejected the call, if it would have ended the process."""


class CoverageTrace(Struct, frozen=True):
    """The execution path of a kernel, which guides the search for accepted calls."""

    path: int = 0
    depth: int = 0
    constants: tuple[int | float | str, ...] = ()
    bound_arguments: dict[str, Any] = {}
    """The initial values of a Python kernel's non-tensor parameters."""
    return_count: int | None = None
    """The number of values that a Python kernel returned, which the runtime may ignore."""


class OutputValue(Struct):
    """One result, or one item of a result that is a list."""

    slot: tuple[int, int]
    """The index of the result, and the index in its list or -1."""
    kind: str
    """Tensor, None, or the name of a Python type."""
    dtype: str = ""
    sizes: tuple[int | None, ...] = ()
    """A fake kernel gives None for what depends on the values."""
    strides: tuple[int | None, ...] = ()
    device: str = ""
    values: NDArray[Any] | None = None
    """A copy of the elements, with the shape `sizes`."""
    aliased_arguments: tuple[Slot, ...] = ()
    """The arguments whose memory it shares."""
    aliased_results: tuple[tuple[int, int], ...] = ()
    """The earlier results whose memory it shares."""
    identical_argument: Slot | None = None
    """The argument that is the same object."""
    storage_offset: int | None = None
    flags: tuple[str, ...] = ()
    """Operations that the runtime applies lazily, such as conjugation."""
    is_too_large: bool = False
    """`values` is None because of the tensor's size."""


class ExecutionResult(Struct):
    rejection: Rejection | None = None
    results: list[OutputValue] = []
    written: dict[Slot, OutputValue] = {}
    """The arguments that the schema says are written, after the call."""
    gradients: dict[Slot, OutputValue] = {}
    images: dict[Slot, bytes] = {}
    """The whole `GuardedBuffer.image` of each tensor argument, after the call."""
    resized: list[Slot] = []
    """The arguments whose sizes, strides, offset or storage have changed."""
    overflowed_allocation: str = ""
    """A description of the tensor that the kernel allocated and whose redzone it overwrote."""
    used_random_generator: bool = False
    trace: CoverageTrace = CoverageTrace()
    page_access: PageAccess | None = None
    kernel_error: KernelError | None = None
    specialized_sizes: list[tuple[Slot, int]] = []
    """The slot and the dim of each symbolic size that a fake kernel has made a constant."""


class Gradients(Struct):
    rejection: Rejection | None = None
    by_slot: dict[Slot, NDArray[Any] | None] = {}
    differentiable_results: list[int] = []
    """The indices in `ExecutionResult.results` of the results that were differentiated."""


class BackwardConfig(Struct, frozen=True):
    """Options for one forward and backward pass."""

    allocation_poison: int = 0
    """The byte with which to fill the memory that either pass allocates."""
    guards_allocations: bool = False
    """Put redzones around the tensors that either pass allocates."""
    repeats_backward: bool = False
    """Run the backward again on the same graph, with new copies of the upstream gradients."""
    autocast_dtype: str = ""
    """Run the forward, but not the backward, under autocast to this dtype."""


class BackwardResult(Struct):
    forward: ExecutionResult
    """Its `rejection`, or its `results`, `images` and overflow, before the backward."""
    gradients: Gradients
    results: list[OutputValue] = []
    """The results of the forward, read again after the first backward."""
    images: dict[Slot, bytes] = {}
    """The whole `GuardedBuffer.image` of each tensor argument, after the first backward."""
    upstream_images: dict[int, bytes] = {}
    """The same for each upstream gradient, by the index of its result."""
    repeated_gradients: Gradients | None = None
    overflowed_allocation: str = ""
    kernel_error: KernelError | None = None


Differentiation = Literal["none", "recorded", "function"]
"""What made an operator's results differentiable although it has no autograd kernel: nothing, the
operations that its kernel ran, or a backward function that its kernel installed."""


class OperatorBackend(Protocol):
    """Executes the operators of one runtime.

    An adapter needs only `list_operators` and `execute_call`. opconform derives `get_schema`, and
    has defaults for `supported_layouts`, `list_examples` and `execute_calls`. A rule that needs
    another absent method is unsupported. The optional methods raise `UnexercisedError` to discard
    a case.
    """

    supported_layouts: frozenset[LayoutKind]
    """The non-contiguous layouts that the runtime can represent. The default is all of them."""

    def list_operators(self) -> list[OperatorSchema]:
        """Return the schema of each operator. A name has the form `namespace::name`."""

    def list_examples(self) -> list[Call]:
        """Return calls that are known to be valid, from which the search starts."""

    def get_schema(self, operator: str) -> OperatorSchema: ...

    def execute_call(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        """Execute `call` on `inputs`, after seeding the random generators with `config.seed`."""

    def execute_calls(self, calls: Sequence[tuple[Call, CallInputs]]) -> list[ExecutionResult]:
        """Execute `calls` in order, and read no result before the last call has returned."""

    def execute_fake(self, call: Call, inputs: CallInputs, is_symbolic: bool) -> ExecutionResult:
        """Compute the metadata of the results of `call` without executing its kernel.

        With `is_symbolic`, sizes above 1 are symbols, and the results hold their concrete values.
        """

    def execute_with_backward(
        self, call: Call, inputs: CallInputs, slots: Sequence[Slot], is_traced: bool
    ) -> ExecutionResult:
        """Execute `call` and its backward for `slots`, eagerly or, with `is_traced`, as a trace."""

    def inspect_autograd(
        self, call: Call, inputs: CallInputs, slots: Sequence[Slot]
    ) -> Differentiation:
        """Return what makes the results of `call` differentiable with respect to `slots`."""

    def differentiate(
        self,
        call: Call,
        inputs: CallInputs,
        slots: Sequence[Slot],
        weights: Mapping[int, GuardedBuffer],
    ) -> Gradients:
        """Return the gradients of `slots`. `weights` has the gradient of each result, by index.

        If the backend has `inspect_backward`, the arguments in `ExecutionResult.written` take the
        indices that follow those of the results.
        """

    def inspect_backward(
        self,
        call: Call,
        inputs: CallInputs,
        slots: Sequence[Slot],
        weights: Mapping[int, GuardedBuffer],
        config: BackwardConfig,
    ) -> BackwardResult:
        """Do as `differentiate` does, and also return the memory before and after the backward.

        Each of `weights` is first converted to the dtype of its result, which autocast may change.
        """
