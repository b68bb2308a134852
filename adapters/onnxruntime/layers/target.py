"""The adapter for the registries of a source tree, whose built-in schemas are those of libonnx."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from opconform.adapters.onnxruntime.layers import source_tree
from opconform.adapters.onnxruntime.layers.reproducers import write_reproducer
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.opset.opsets import Layers, Opset, Request
from opconform.fuzz.rule import Check

_Found = tuple[int | None, int] | None
_decode_lookup = msgspec.json.Decoder(tuple[str, _Found]).decode


class SourceTreeTarget:
    name = "onnxruntime"
    variant = "source"

    def __init__(self, source: str) -> None:
        self._root = source_tree.locate_tree(source)
        self.version = source_tree.read_tree_version({"source": source})
        self._shim = shim = ctypes.PyDLL(str(source_tree.build_shim(self._root)))
        shim.initialize_shim()
        for name in ("find_in_registry", "find_layered", "list_schemas", "newest_opsets"):
            getattr(shim, name).restype = ctypes.c_char_p

    def list_schemas(self) -> list[tuple[str, str, int, bool]]:
        return [*map(tuple, msgspec.json.decode(self._shim.list_schemas())[:-1])]

    def newest_opsets(self) -> dict[str, int]:
        return dict(msgspec.json.decode(self._shim.newest_opsets())[:-1])

    def find_schema(self, domain: str, name: str, opset: int) -> int | None:
        found = self.find_layered((), Request(domain, name, opset))
        return found[1] if found else None

    def find_in_registry(
        self, opsets: Sequence[Opset], request: Request
    ) -> tuple[Sequence[bool], int | None]:
        tokens = [*_encode_opsets(opsets), *request]
        accepted, found = _decode_lookup(self._shim.find_in_registry(_join_tokens(tokens)))
        return tuple([digit == "1" for digit in accepted]), found[1] if found else None

    def find_layered(self, layers: Layers, request: Request) -> _Found:
        tokens = [len(layers), *(token for layer in layers for token in _encode_opsets(layer))]
        accepted, found = _decode_lookup(self._shim.find_layered(_join_tokens([*tokens, *request])))
        if "0" in accepted:
            raise RefusedError("RegisterOpSet failed")
        return found

    def repro(self, checks: Sequence[Check], what: str) -> str:
        return write_reproducer(checks, self._root)


def _encode_opsets(opsets: Sequence[Opset]) -> Iterator[Any]:
    yield len(opsets)
    for domain, baseline, top, schemas in opsets:
        yield from (domain, baseline, top, len(schemas))
        for schema in schemas:
            yield from schema


def _join_tokens(tokens: Sequence[Any]) -> bytes:
    return "\0".join(map(str, tokens)).encode()
