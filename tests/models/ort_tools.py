"""ONNX Runtime's own converter, config generator and parser, to compare `cover` with."""

import json
import logging
import os
import re
from contextlib import redirect_stdout
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
from onnxruntime.tools.convert_onnx_models_to_ort import OptimizationStyle, _convert
from onnxruntime.tools.ort_format_model import create_config_from_models
from onnxruntime.tools.reduced_build_config_parser import parse_config

from opconform.cover import cover

__all__ = [
    "BUNDLED_MODELS",
    "convert_to_ort",
    "copy_bundled_models",
    "create_config_from_models",
    "generate_cover_config",
    "generate_ort_config",
    "parse_config",
    "read_config_entries",
]
BUNDLED_MODELS = sorted(Path(onnx.__file__).parent.rglob("*.onnx"))
logging.getLogger("ort_format_model.utils").setLevel(logging.WARNING)
onnxruntime.set_default_logger_severity(4)


def copy_bundled_models(directory):
    """Copy the `onnx` package's models to `directory`, except two that need a training build."""
    for path in BUNDLED_MODELS:
        if "gradient" in path.parent.name:
            continue
        model = onnx.load(path)
        for node in model.graph.node:
            if node.op_type == "StringNormalizer":  # its default locale may not be installed
                node.attribute.append(onnx.helper.make_attribute("locale", "C"))
        name = path.parent.name if path.stem == "model" else path.stem
        onnx.save(model, directory / f"{name}.onnx")
        yield directory / f"{name}.onnx"


def convert_to_ort(model, directory, level="disable", style="Fixed"):
    """Convert `model` with ONNX Runtime's converter, and return the path of the `.ort` file."""
    settings = {"session.qdqisint8allowed": "0"}
    if style == "Runtime":
        settings["optimization.minimal_build_optimizations"] = "save"
    with redirect_stdout(None):
        (converted,) = _convert(
            Path(model),
            directory,
            level,
            OptimizationStyle[style],
            None,
            False,
            False,
            None,
            settings,
        )
    return converted


def generate_ort_config(model, directory, level="disable"):
    """Convert `model` to `.ort`, and return the typed config that ONNX Runtime generates for it."""
    converted = convert_to_ort(model, directory, level)
    create_config_from_models([converted], directory / "ort.config", enable_type_reduction=True)
    converted.unlink()
    return directory / "ort.config"


def generate_cover_config(model, directory, **options):
    """Return the path of the typed config that `cover` writes for `model`."""
    (directory / "typed.config").write_text('ai.onnx;1;Abs{"inputs": {"0": ["float"]}}')
    cover(
        str(directory / "typed.config"),
        [str(model)],
        write=str(directory / "cover.config"),
        **options,
    )
    return directory / "cover.config"


def read_config_entries(config):
    """Return `domain;opset;Op` for each entry of `config`, and a longer string for each type."""
    entries = set()
    for line in config.read_text().splitlines():
        if line.startswith("#"):
            continue
        prefix, _, operators = line.rpartition(";")
        for operator, types in re.findall(r"(\w+)(\{.*?\](?:\}\}|\]\}))?(?:,|$)", operators):
            name = f"{prefix};{operator}"
            entries.add(name)
            for section, content in json.loads(types or "{}").items():
                types_by_index = {"": content} if section == "custom" else content
                for index, type_names in types_by_index.items():
                    entries |= {f"{name} {section}{index} {type_name}" for type_name in type_names}
    return entries
