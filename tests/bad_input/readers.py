"""For each input format: valid samples, a mutator, and a function that runs the product on it.

A reader works in the current directory. It may return, or raise one of `EXPECTED_ERRORS`.
"""

import atexit
import io
import json
import zipfile
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import onnx.parser
from bad_input.mutations import mutate_bytes, mutate_json
from google.protobuf import json_format
from models.ort_tools import convert_to_ort
from msgspec.structs import replace
from paths import TESTS_DIRECTORY

from opconform import AbortedError, RefusedError, UnexercisedError, UsageError
from opconform.adapters.models.onnx import reading  # noqa: F401 (loaded before any resource limit)
from opconform.adapters.reference import ReferenceTarget
from opconform.adapters.targets import BASELINE_DIRECTORY
from opconform.adapters.wire.replies import CrashedError, read_reply
from opconform.adapters.wire.server import handle_requests
from opconform.cover import cover
from opconform.fuzz.cases import IndexedCases
from opconform.reference_impl import ParseError, parse_schema
from opconform.reports.baseline import read_baseline, write_baseline
from opconform.reports.files import read_report
from opconform.reports.merge import merge_reports
from opconform.reports.model import Report
from opconform.reports.render.diff import compare_reports, print_diff
from opconform.reports.render.outputs import write_outputs
from opconform.reports.render.terminal import print_report
from opconform.runner.export import generate_export_lines
from opconform.runner.figures import draw_failure
from opconform.runner.options import Options, parse_options
from opconform.runner.rule_registry import get_target_rules
from opconform.runner.session import Session
from opconform.runner.settings_file import apply_settings

EXPECTED_ERRORS = (UsageError, ParseError)

MODELS = TESTS_DIRECTORY / "models"
STORED_REPORT = TESTS_DIRECTORY / "stored/report-1.json"
REFERENCE_TARGET = "opconform.adapters.reference:ReferenceTarget"
ORT_CONFIG = b"""# types
ai.onnx;13,14;Relu{"inputs": {"0": ["float"]}},Mul,OneHot{"custom": [["a", "b", "c"]]}
com.microsoft;1;Gelu
"""
SELECTED_OPERATORS = b"""include_all_operators: false
operators:
  aten::relu: &flags {is_root_operator: true, include_all_overloads: false}
  aten::linear: {<<: *flags, name: "aten::linear", debug_info: [a]}
kernel_metadata: {add: [Float]}
custom_classes: [x]
"""
KERNEL_YAML = b"""- op: relu.out
  kernels:
    - arg_meta: null
      kernel_name: torch::executor::relu_out
- func: addmm.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
  type_alias: {T0: [Float, Double]}
  dim_order_alias: {D0: [0, 1]}
  kernels:
    - arg_meta: {self: [T0, D0], out: [T0, D0]}
      kernel_name: mine::addmm_out
"""
SETTINGS = b"""[tool.opconform]
targets = ["reference", "exec:peer", "a.b:C"]
rule = ["tensor.*", "schema.parse-*"]
seed = 3
time = 1.5
shard = "1/2"
json = "out/report.json"
baseline = "known.json"
option = { sanitize = 1 }
"""
ONNX_MODEL_TEXT = """<ir_version: 10, opset_import: ["": 17, "mine": 1]>
tiny (float[2] x, bool c) => (float[2] y) {
    a = mine.Twice<alpha = 0.5>(x)
    k = Constant<value = float[1] {2}>()
    b = Cast<to = 1>(a)
    y = If(c) <then_branch = yes () => (float[2] p) { p = HardSwish(b) },
               else_branch = no () => (float[2] q) { q = Mul(a, k) }>
}
<domain: "mine", opset_import: ["": 17]>
Twice<alpha>(x) => (y) { t = LeakyRelu<alpha: float = @alpha>(x)  y = Add(t, t) }
"""


class Reader(NamedTuple):
    load_samples: Callable[[], list[bytes]]
    mutate: Callable
    read: Callable[[bytes], object]


def write_input(name, data):
    Path(name).write_bytes(data)
    return name


def make_sample_loader(pattern):
    return lambda: [path.read_bytes() for path in sorted(TESTS_DIRECTORY.glob(pattern))]


def build_schema_samples():
    cases = IndexedCases(get_target_rules()["schema.parse-agrees"].cases, 0, "parsers")
    return [cases.get_case(index).text.encode() for index in range(400, 700)]


def read_schema(data):
    schema = parse_schema(data.decode(errors="surrogateescape"))
    assert parse_schema(str(schema)) == schema


@cache
def build_onnx_model():
    return onnx.parser.parse_model(ONNX_MODEL_TEXT).SerializeToString()


@cache
def build_ort_model():
    with TemporaryDirectory() as directory:
        model = write_input(f"{directory}/model.onnx", build_onnx_model())
        return convert_to_ort(model, Path(directory)).read_bytes()


def mutate_onnx(rng, data):
    """Mutate bytes or, half of the time, fields, because most byte changes break a protobuf."""
    fields = json_format.MessageToJson(onnx.ModelProto.FromString(data)).encode()
    if rng.random() < 0.5:
        with suppress(json_format.ParseError, ValueError, SystemError):
            return json_format.Parse(
                mutate_json(rng, fields), onnx.ModelProto()
            ).SerializeToString()
    return mutate_bytes(rng, data)


def run_cover(list_file, model):
    return cover(
        str(list_file),
        [str(model)],
        write="minimal",
        json="cover.json",
        junit="cover.xml",
        sarif="cover.sarif",
    )


def read_list(model, data):
    run_cover(
        write_input("list", data),
        MODELS / model if model else write_input("model.onnx", build_onnx_model()),
    )


def read_model(name, data):
    run_cover("/dev/null", write_input(name, data))


def load_graph_samples():
    archives = map(zipfile.ZipFile, sorted(MODELS.glob("*.pt2")))
    return [
        archive.read(name)
        for archive in archives
        for name in archive.namelist()
        if "models/" in name
    ]


def build_pt2_archive(graph):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("m/models/model.json", graph)
    return data.getvalue()


def build_report_samples():
    """Return a stored report, a shard, a merged report, and reports with drawable failures."""
    report = read_report(STORED_REPORT)
    shards = {str(index): replace(report, shard=(index, 3)) for index in (1, 2)}
    samples = [report, shards["1"], merge_reports(shards)]
    failed_result = next(result for result in report.results if result.failures)
    for rule_id in ("tensor.view", "dispatch.lifecycle-agrees", "opset.layering-agrees"):
        case = IndexedCases(get_target_rules()[rule_id].cases, 0, "").get_case(1)
        failure = replace(failed_result.failures[0], case=case, expected="at step 4: x")
        result = replace(failed_result, rule=rule_id, failures=[failure])
        samples.append(replace(report, results=[result]))
    return [msgspec.json.encode(sample) for sample in samples]


def process_report(data):
    report = read_report(write_input("in.json", data))
    stored_report = read_report(STORED_REPORT)
    with redirect_stdout(io.StringIO()):
        merged = merge_reports({"in.json": report})
        formats = ("json", "junit", "markdown", "html", "sarif")
        write_outputs(merged, **{name: f"out.{name}" for name in formats}, figure=draw_failure)
        print_report(merged, merged.seconds, True)
        with suppress(UsageError):
            print_diff(compare_reports(stored_report, report))
            merge_reports({"in.json": report, "other": replace(stored_report, shard=(3, 3))})
    assert msgspec.json.decode(Path("out.json").read_bytes(), type=Report)


def build_baseline_samples():
    """Return one-entry baselines: a generated one for each rule, then some built-in entries."""
    entries = []
    for rule in get_target_rules().values():
        with suppress(IndexError):  # the rule has too few examples
            cases = IndexedCases(rule.cases, 0, "")
            entry = {"reason": "", "kind": "wrong", "what": "x", "features": ["f"]}
            entry["case"] = msgspec.to_builtins(cases.get_case(1))
            entry["passing"] = [msgspec.to_builtins(cases.get_case(3))]
            entries.append((rule.id, entry))
    for path in sorted(BASELINE_DIRECTORY.glob("*.json")):
        for target in json.loads(path.read_text())["baselines"].values():
            for rule_id, rule_entries in target["rules"].items():
                if rule_entries:
                    entries.append((rule_id, rule_entries[0] | {"passing": []}))
    return encode_messages(
        {"format": 1, "baselines": {"t": {"version": "", "rules": {rule_id: [entry]}}}}
        for rule_id, entry in entries
    )


@cache
def get_replay_session():
    """Return a session shared by all inputs, because starting one takes longer than most inputs."""
    session = Session([REFERENCE_TARGET], Options(cases=0, jobs=1, timeout=0.05, memory=500))
    atexit.register(session.__exit__)
    return session


def process_baseline(data):
    baseline = read_baseline(Path(write_input("in.json", data)))
    write_baseline(baseline, Path("out.json"))
    session = get_replay_session()
    for target in baseline.baselines.values():
        for rule in target.rules.keys() & get_target_rules().keys():
            session.write_final_report(
                session.run_tasks(
                    [(REFERENCE_TARGET, rule)], replays={REFERENCE_TARGET: target.rules}
                )
            )


def read_settings(data):
    write_input("pyproject.toml", data)
    write_input("known.json", b'{"format": 1, "baselines": {}}')
    targets, settings = apply_settings([], {}, Path.cwd())
    Session(targets, parse_options(settings))  # it checks its arguments, and starts nothing


@cache
def build_request_sequences():
    """Return a handshake, and the wire requests of one exported case of each rule."""
    vectors = [json.loads(line) for line in generate_export_lines((), 0, 2, ())][1:]
    calls_by_rule = {vector["rule"]: vector["calls"] for vector in vectors}
    sequences = [[{"id": 1, "method": "hello", "arguments": [1]}]]
    for calls in calls_by_rule.values():
        requests = [{key: call[key] for key in ("id", "method", "arguments")} for call in calls]
        sequences.append(requests)
    return sequences


def serve_requests(requests):
    replies = io.BytesIO()
    handle_requests(ReferenceTarget, "reference", io.BytesIO(requests), replies)
    return replies.getvalue().splitlines()


def encode_messages(messages):
    return [json.dumps(message).encode() for message in messages]


def mutate_line(rng, data):
    lines = data.split(b"\n")
    index = rng.randrange(len(lines))
    return b"\n".join([*lines[:index], mutate_json(rng, lines[index]), *lines[index + 1 :]])


def build_reply_samples():
    """Return samples that consist of a method name, a space and a reply to that method."""
    samples = {}
    for requests in build_request_sequences():
        for request, reply in zip(
            requests, serve_requests(b"\n".join(encode_messages(requests))), strict=True
        ):
            (line,) = encode_messages([json.loads(reply) | {"id": 1}])
            samples[request["method"], b"answer" in line] = f"{request['method']} ".encode() + line
    return list(samples.values())


def mutate_reply(rng, data):
    method, _, line = data.partition(b" ")
    return method + b" " + mutate_json(rng, line)


def process_reply(data):
    method, _, line = data.partition(b" ")
    with suppress(RefusedError, AbortedError, UnexercisedError, CrashedError):
        read_reply(line, 1, method.decode())


READERS = {
    "schema": Reader(build_schema_samples, mutate_bytes, read_schema),
    "config": Reader(
        lambda: [ORT_CONFIG, b"!globally_allowed_types;float,bool\nai.onnx;14;Relu\n"],
        mutate_bytes,
        partial(read_list, None),
    ),
    "pytorch-yaml": Reader(
        lambda: [b"- aten::relu\n- aten::add.Tensor\n", SELECTED_OPERATORS],
        mutate_bytes,
        partial(read_list, "perceptron.pt2"),
    ),
    "executorch-yaml": Reader(
        make_sample_loader("models/*.yaml"), mutate_bytes, partial(read_list, "perceptron.pte")
    ),
    "kernel-yaml": Reader(
        lambda: [KERNEL_YAML], mutate_bytes, partial(read_list, "perceptron.pte")
    ),
    "names": Reader(
        lambda: [b"aten::relu;aten::linear;aten::add.Tensor\n"],
        mutate_bytes,
        partial(read_list, "perceptron.pt2"),
    ),
    "report": Reader(build_report_samples, mutate_json, process_report),
    "baseline": Reader(build_baseline_samples, mutate_json, process_baseline),
    "settings": Reader(lambda: [SETTINGS], mutate_bytes, read_settings),
    "request": Reader(
        lambda: [b"\n".join(encode_messages(requests)) for requests in build_request_sequences()],
        mutate_line,
        serve_requests,
    ),
    "reply": Reader(build_reply_samples, mutate_reply, process_reply),
    "pte": Reader(
        make_sample_loader("models/*.pte"), mutate_bytes, partial(read_model, "model.pte")
    ),
    "pt2": Reader(
        make_sample_loader("models/*.pt2"), mutate_bytes, partial(read_model, "model.pt2")
    ),
    "pt2-graph": Reader(
        load_graph_samples,
        mutate_json,
        lambda graph: read_model("model.pt2", build_pt2_archive(graph)),
    ),
    "ort": Reader(lambda: [build_ort_model()], mutate_bytes, partial(read_model, "model.ort")),
    "onnx": Reader(lambda: [build_onnx_model()], mutate_onnx, partial(read_model, "model.onnx")),
}
