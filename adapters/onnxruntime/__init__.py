"""The ONNX Runtime adapter: schema and kernel tables, sessions, and custom operators."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
