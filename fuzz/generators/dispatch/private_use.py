"""Programs for PrivateUse1, the device of out-of-tree backends, derived from other programs."""

from collections.abc import Callable, Sequence

import msgspec

from opconform.fuzz.cases import encode_json
from opconform.fuzz.generators.dispatch.steps import Program
from opconform.fuzz.source import Source

_DEVICE = b"PrivateUse1"
_PROBABILITY = 0.2
_decode_program = msgspec.json.Decoder(Program).decode
Renaming = dict[bytes, bytes]
"""The replacement of each substring in the JSON of a program."""
# Only the dense CPU keys are renamed: no other PrivateUse1 tensor exists without a backend.
CPU_RENAMING = {b'"CPU': b'"' + _DEVICE, b"AutogradCPU": b"Autograd" + _DEVICE}
TENSOR_RENAMINGS = (CPU_RENAMING, {b"Meta": _DEVICE})
KEY_RENAMINGS = ({b"CUDA": _DEVICE}, {b"XLA": _DEVICE}, *TENSOR_RENAMINGS)


def include_private_use(
    generate: Callable[[Source], Program], renamings: Sequence[Renaming]
) -> Callable[[Source], Program]:
    """Return `generate`, changed to apply one of `renamings` to some programs.

    A renaming is one-to-one, so it preserves which keys and kernel names are equal.
    """

    def generate_program(source: Source) -> Program:
        program = generate(source)
        if not source.chance(_PROBABILITY):
            return program
        text = encode_json(program)
        for old, new in source.choice(renamings).items():
            text = text.replace(old, new)
        return _decode_program(text)

    return generate_program


def uses_private_use(program: Program) -> bool:
    return _DEVICE in encode_json(program)
