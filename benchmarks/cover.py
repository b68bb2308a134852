"""Measures the figures in docs/cover.md. Exits 1 if a target is missed or a difference is new.

python benchmarks/cover.py [speed] [shipped] [nodes] [ort] [minilm]
ONNXRUNTIME_SOURCE=CHECKOUT python benchmarks/cover.py registrations

`registrations` compares each kernel's type string with ONNX Runtime's source.
`minilm` downloads Xenova/all-MiniLM-L6-v2, and needs `pip install huggingface_hub`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path

from onnx import TensorProto, helper, save
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from opconform.adapters.models.onnx.tables import find_schema
from opconform.adapters.models.onnx.type_strings import get_type_string
from opconform.reference_impl.oplists.kernel_types import KERNEL_TYPES
from opconform.reference_impl.oplists.model import COMBINED_TYPES, UNTYPED
from opconform.reports.errors import UsageError

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from models.ort_tools import (
    convert_to_ort,
    copy_bundled_models,
    create_config_from_models,
    generate_cover_config,
    generate_ort_config,
    read_config_entries,
)

TARGET_SECONDS = 3
TYPICAL_NODE_COUNT = 1000
WEIGHT_BYTES = 2**30
LAYER_WIDTH = 1024


def save_large_model(path, node_count):
    """Write a model of `node_count` nodes in dense layers, with 1 GB of external weights."""
    layer_bytes = 4 * LAYER_WIDTH * LAYER_WIDTH
    weights = []
    for index in range(WEIGHT_BYTES // layer_bytes):
        weight = TensorProto(
            name=f"w{index}", data_type=TensorProto.FLOAT, dims=[LAYER_WIDTH, LAYER_WIDTH]
        )
        weight.data_location = TensorProto.EXTERNAL
        external_data = {
            "location": "weights",
            "offset": index * layer_bytes,
            "length": layer_bytes,
        }
        for key, value in external_data.items():
            weight.external_data.add(key=key, value=str(value))
        weights.append(weight)
    with (path.parent / "weights").open("wb") as file:
        file.writelines(b"\1" * layer_bytes for _ in weights)

    nodes = []
    for index in range(node_count):
        layer_index, index_in_layer = divmod(index, 5)
        layer = [
            ("MatMul", [weights[layer_index % len(weights)].name], {}),
            ("Add", ["v0"], {}),
            ("Cast", [], {"to": TensorProto.FLOAT}),
            ("HardSwish", [], {}),
            ("Softmax", [], {}),
        ]
        operator, extra_inputs, attributes = layer[index_in_layer]
        inputs = [f"v{index}", *extra_inputs]
        nodes.append(helper.make_node(operator, inputs, [f"v{index + 1}"], **attributes))
    graph_input, graph_output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, LAYER_WIDTH])
        for name in ("v0", f"v{node_count}")
    )
    graph = helper.make_graph(nodes, "large", [graph_input], [graph_output], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), path)


def measure_speed(directory):
    """Time `opconform cover` on large models, and return whether it meets `TARGET_SECONDS`."""
    meets_target = True
    model = directory / "large.onnx"
    for node_count in TYPICAL_NODE_COUNT, 10 * TYPICAL_NODE_COUNT:
        save_large_model(model, node_count)
        config = generate_cover_config(model, directory)
        command = [sys.executable, "-m", "opconform", "cover", config, model]
        durations = []
        for _ in range(5):
            start_time = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            durations.append(time.perf_counter() - start_time)
        median, maximum = statistics.median(durations), max(durations)
        print(f"1 GB of weights, {node_count:,} nodes: {median:.2f} s, at worst {maximum:.2f} s")
        meets_target &= median <= TARGET_SECONDS
    return meets_target


def compare_with_ort(models, directory):
    """Return whether opconform and ONNX Runtime generate the same config for all `models`."""
    all_match = True
    for level, options in ("disable", {}), ("all", {"as_ort": True}):
        match_count = 0
        for model in models:
            actual = read_config_entries(generate_cover_config(model, directory, **options))
            expected = read_config_entries(generate_ort_config(model, directory, level))
            if actual == expected:
                match_count += 1
            else:
                print(f"  {model.name}: extra {actual - expected}, missing {expected - actual}")
        print(f"converted at `{level}`: {match_count} of {len(models)} models agree")
        all_match &= match_count == len(models)
    return all_match


def save_node_tests(directory):
    """Write the model of each ONNX node test in turn to one file, and yield its path."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        save(case.model, directory / "case.onnx")
        yield directory / "case.onnx"


def compare_ort_files(directory):
    """Compare the config that `cover` writes for each converted model with ONNX Runtime's."""
    outcomes, expected_config = Counter(), directory / "ort.config"
    for model in chain(copy_bundled_models(directory), save_node_tests(directory)):
        try:
            converted = convert_to_ort(model, directory, "all")
            create_config_from_models([converted], expected_config, enable_type_reduction=True)
        except Exception:  # the runtime's errors have no more specific base class
            outcomes["beyond ONNX Runtime or its generator"] += 1
            continue
        expected = read_config_entries(expected_config)
        actual = read_config_entries(generate_cover_config(converted, directory))
        outcomes["same" if actual == expected else "different"] += 1
        if actual != expected:
            print(f"  extra {actual - expected}, missing {expected - actual}")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()))
    return not outcomes["different"]


def compare_node_tests(directory):
    """Compare the required operators of each ONNX node test with ONNX Runtime's.

    Requiring fewer operators than the runtime does would give a false `covered` result.
    """
    outcomes = Counter()
    for model in save_node_tests(directory):
        try:
            expected = read_config_entries(generate_ort_config(model, directory))
        except Exception:  # the runtime's errors have no more specific base class
            outcomes["beyond ONNX Runtime or its generator"] += 1
            continue
        try:
            actual = read_config_entries(generate_cover_config(model, directory))
        except UsageError as error:
            outcomes["need --optimize" if "--optimize" in str(error) else "refused"] += 1
            continue
        if actual == expected:
            outcomes["same"] += 1
        else:
            outcomes["more" if actual > expected else "less"] += 1
    print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()))
    return not (outcomes["less"] or outcomes["refused"])


def read_source_type_strings(source):
    """Return the type strings in the checkout `source`, by (domain, operator, first opset)."""
    sys.path.insert(0, str(source / "tools" / "ci_build"))
    import op_registration_utils as upstream

    type_strings = defaultdict(list)

    class Collector(upstream.RegistrationProcessor):
        def process_registration(self, _lines, constant, operator, first, _last, type_string):
            domain = upstream.map_ort_constant_to_domain(constant)
            name = "std::string" if type_string == "string" else type_string or UNTYPED
            is_single = name == UNTYPED or name in KERNEL_TYPES.values()
            type_strings[domain, operator, first].append(name if is_single else COMBINED_TYPES)

    for path in upstream.get_kernel_registration_files(str(source))[:2]:  # not the training kernels
        upstream.process_kernel_registration_file(path, Collector())
    return type_strings


def compare_registrations(_directory):
    expected = read_source_type_strings(Path(os.environ["ONNXRUNTIME_SOURCE"]))
    outcomes = Counter()
    for kernel_key in {
        (kernel.domain or "ai.onnx", kernel.op_name, kernel.version_range[0])
        for kernel in get_all_opkernel_def()
    }:
        schema = find_schema(*kernel_key)
        kernels = [kernel for kernel in schema.registrations if kernel.first == kernel_key[2]]
        for kernel in kernels:
            actual = get_type_string(schema, kernel)
            if actual in expected[kernel_key]:
                outcomes["same"] += 1
            elif len(kernels) > len(expected[kernel_key]):
                outcomes["newer than the source"] += 1
            else:
                outcomes["different"] += 1
                print(f"  {kernel_key}: expected one of {expected[kernel_key]}, got {actual!r}")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()))
    return not outcomes["different"]


def compare_minilm(directory):
    from huggingface_hub import hf_hub_download

    file_names = ("onnx/model.onnx", "onnx/model_quantized.onnx")
    models = [Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in file_names]
    return compare_with_ort(models, directory)


PARTS = {
    "speed": measure_speed,
    "shipped": lambda directory: compare_with_ort(list(copy_bundled_models(directory)), directory),
    "nodes": compare_node_tests,
    "ort": compare_ort_files,
    "minilm": compare_minilm,
}
if "ONNXRUNTIME_SOURCE" in os.environ:
    PARTS["registrations"] = compare_registrations


def main():
    results = []
    for part in sys.argv[1:] or PARTS:
        print(f"{part}:")
        with tempfile.TemporaryDirectory() as directory:
            results.append(PARTS[part](Path(directory)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
