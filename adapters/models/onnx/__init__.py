"""ONNX models, as the installed ONNX Runtime would assign kernels to them."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
