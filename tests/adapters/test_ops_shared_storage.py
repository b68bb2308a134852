"""Arguments with a `storage_slot` share a storage in the PyTorch operator backend."""

import numpy as np
import pytest
from msgspec.structs import replace

from opconform.conformance.ops.buffers import get_buffer
from opconform.conformance.ops.contract import REDZONE_BYTES
from opconform.fuzz.operators.calls import Call, Fill, Operand

BASE_SLOT = ("self", -1)
ALIAS_SLOT = ("other", -1)
OPERAND = Operand("float32", (4,), Fill("given", values=(1, 2, 3, 4)))
BASE_BUFFER = get_buffer(OPERAND)
BUFFERS = {
    BASE_SLOT: BASE_BUFFER,
    ALIAS_SLOT: replace(BASE_BUFFER, sizes=(2, 2), strides=(1, 2), storage_slot=BASE_SLOT),
}


def test_write_through_an_alias_changes_the_base_and_both_images():
    from opconform.adapters.torch.ops.tensors import build_tensors

    (base, read_base), (alias, read_alias) = build_tensors(BUFFERS, "cpu").values()
    alias[0, 1] = -3
    assert base.tolist() == [1, 2, -3, 4]
    assert read_alias() == read_base()
    assert np.frombuffer(read_base(), np.float32, 4, REDZONE_BYTES).tolist() == base.tolist()


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_fake_inputs_share_a_storage(is_symbolic):
    from opconform.adapters.torch.ops.fakes import FakeExecutor
    from opconform.adapters.torch.ops.schemas import build_schema

    schema = build_schema("aten::view_as", "CPU")
    call = Call(schema.name, {"self": OPERAND, "other": replace(OPERAND, sizes=(2, 2))})
    (result,) = FakeExecutor("cpu").execute_call(schema, call, BUFFERS, is_symbolic).results
    assert result.aliased_arguments == (BASE_SLOT, ALIAS_SLOT)
