"""KernelBench's files: `ModelNew` is checked against `Model`, on the inputs of `get_inputs`."""

from typing import Any

from opconform.adapters.operator_selection import split_source
from opconform.adapters.torch.ops.callables.discovery import PlainCallable
from opconform.adapters.torch.ops.callables.interception import bind_constructor
from opconform.adapters.torch.ops.callables.signatures import bind_arguments, list_input_parameters
from opconform.adapters.torch.ops.lazy_tensors import LazyTensorMode
from opconform.adapters.torch.ops.recording import Recorder
from opconform.adapters.torch.ops.sources import import_source

_MAX_COMPUTED_ELEMENTS = 2**22


def record_inputs(operator: PlainCallable, reference: str, recorder: Recorder) -> None:
    """Record the call that `get_inputs` describes, in the module of `operator` or of `reference`.

    The call has no weights: as in KernelBench, a model may preprocess them in its constructor.
    """
    module: Any = operator.module
    if reference and not hasattr(module, "get_inputs"):
        module = import_source(split_source(reference)[0], is_python=True).module
    if operator.kind != "module" or not hasattr(module, "get_inputs"):
        return
    with LazyTensorMode(_MAX_COMPUTED_ELEMENTS):  # the inputs may take many gigabytes
        inputs = module.get_inputs()
        constructor_arguments: Any = getattr(module, "get_init_inputs", list)()
    arguments = bind_arguments(list_input_parameters(operator), inputs, {})
    recorder.add_call(
        operator.name, arguments | bind_constructor(operator, constructor_arguments, {})
    )
