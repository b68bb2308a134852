"""The PyTorch adapter's methods for the DLPack rules."""

from typing import Any

import torch


class TorchDLPack:
    def import_dlpack(self, producer: Any) -> Any:
        return torch.from_dlpack(producer)

    def export_dlpack(self, tensor: Any, **keywords: Any) -> Any:
        return tensor.__dlpack__(**keywords)

    def read_values(self, tensor: Any) -> Any:
        return tensor.tolist()
