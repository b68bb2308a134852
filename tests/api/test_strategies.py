import pytest
from hypothesis import find, given, settings

from opconform import strategies
from opconform.fuzz.generators.dispatch.steps import ReleaseStep
from opconform.fuzz.generators.tensor import layouts
from opconform.fuzz.source import RandomSource
from opconform.reference_impl import (
    ParseError,
    Tensor,
    TensorError,
    first_difference,
    infer_schema,
    parse_schema,
)

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@deterministic
@given(strategies.odd_schema_texts(), strategies.malformed_schema_texts())
def test_reformatted_schemas_parse_and_malformed_schemas_raise(reformatted, malformed):
    assert parse_schema(reformatted).name
    with pytest.raises(ParseError):
        parse_schema(malformed)


@deterministic
@given(strategies.kernel_signatures())
def test_signature_pair_lists_its_difference(pair):
    difference = first_difference(parse_schema(pair.declared), parse_schema(pair.kernel))
    expected_changes = ((difference.aspect, difference.position),) if difference else ()
    assert pair.changes == expected_changes


@deterministic
@given(strategies.python_kernels())
def test_python_kernel_builds_with_all_parameters(kernel):
    assert len(infer_schema(kernel.build(Tensor), "f").arguments) == len(kernel.parameters)


def test_hypothesis_shrinks_generated_cases():
    def has_release_step(program):
        return any(isinstance(step, ReleaseStep) for step in program.steps)

    assert (
        len(find(strategies.dispatch_programs(), has_release_step, settings=deterministic).steps)
        == 3
    )
    assert (
        find(strategies.cases("schema.parse-agrees"), bool, settings=deterministic).text
        == "f() -> ()"
    )


LAYOUT_PREDICATES = {
    "0-dim": lambda tensor: tensor.rank == 0,
    "past the limit": lambda tensor: tensor.rank == 17,
    "empty": lambda tensor: tensor.numel == 0,
    "offset": lambda tensor: tensor.offset > 0,
    "channels last": lambda tensor: (
        tensor.dim_order == (0, 2, 3, 1) and tensor.strides[1] == 1 < tensor.sizes[1]
    ),
    "permuted": lambda tensor: (
        tensor.dim_order == (1, 0) and tensor.strides == (1, tensor.sizes[0]) != (1, 1)
    ),
    "sliced": lambda tensor: tensor.rank == 1 and tensor.sizes[0] > 1 and tensor.strides[0] > 1,
    "stride 0": lambda tensor: tensor.rank == 1 and tensor.sizes[0] > 1 and tensor.strides == (0,),
    "overlapping": lambda tensor: (
        tensor.rank == 2 and min(tensor.sizes) > 1 and tensor.strides == (1, 1)
    ),
    "free stride at size 1": lambda tensor: tensor.sizes == (1,) and tensor.strides[0] > 2,
    "huge": lambda tensor: tensor.numel > 2**32,
}


@pytest.mark.parametrize("name", LAYOUT_PREDICATES)
def test_tensor_generator_covers_layout(name):
    tensors = (layouts.generate_tensor(RandomSource(b"%d" % seed)) for seed in range(5000))
    assert any(map(LAYOUT_PREDICATES[name], tensors))


@settings(deterministic, max_examples=300)
@given(strategies.tensors())
def test_tensor_converts_to_numpy_and_torch(layout):
    import torch

    array, tensor = strategies.to_numpy(layout), strategies.to_torch(layout)
    assert array.shape == tensor.shape == layout.sizes
    assert array.strides == tuple(stride * array.itemsize for stride in layout.strides)
    assert (tensor.stride(), tensor.storage_offset()) == (layout.strides, layout.offset)
    assert tensor.dtype == getattr(torch, layout.dtype)
    assert bytes(tensor.untyped_storage()[:64].tolist()) == array.base.tobytes()[:64]


@deterministic
@given(strategies.tensors(dtypes=["bfloat16", "int8"], max_rank=2))
def test_tensors_respect_dtypes_and_max_rank(layout):
    assert layout.dtype in ("bfloat16", "int8") and layout.rank <= 2


@settings(deterministic, max_examples=300)
@given(strategies.tensor_groups(3))
def test_group_outlier_differs_in_one_property(group):
    outlier, common = sorted(set(group), key=group.count)
    differing_fields = [
        name
        for name in outlier.__struct_fields__
        if getattr(outlier, name) != getattr(common, name)
    ]
    differs_by_unit_dim = abs(outlier.rank - common.rank) == 1 and outlier.numel == common.numel
    assert len(differing_fields) == 1 or differs_by_unit_dim
    assert strategies.to_numpy(outlier).shape == outlier.sizes


def test_dtype_values_include_limits():
    def find_value(dtype, predicate):
        search_settings = settings(deterministic, max_examples=500)
        return find(strategies.dtype_values(dtype), predicate, settings=search_settings)

    assert find_value("int8", lambda value: value < -127) == -128
    assert find_value("float16", lambda value: 65500 < value < 1e9) == 65504


def test_huge_tensor_is_rejected_by_numpy_and_allowed_on_meta():
    with pytest.raises(TensorError, match="past the limit"):
        strategies.to_numpy(Tensor(sizes=(2**20, 2**20)))
    assert strategies.to_torch(Tensor("Meta", sizes=(2**20, 2**20))).numel() == 2**40


@pytest.mark.parametrize("options", [{"dtypes": ["half"]}, {"dtypes": []}, {"max_rank": -1}])
def test_invalid_options_raise_before_generation(options):
    with pytest.raises(TensorError):
        strategies.tensors(**options)


def test_as_strategy_accepts_a_custom_generator():
    strategy = strategies.as_strategy(lambda source: source.integer(3, 9))
    assert find(strategy, lambda value: value > 4, settings=deterministic) == 5
