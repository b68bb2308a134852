"""The reference adapter with a fault in each suite. The stored files depend on its behavior."""

from opconform import RefusedError
from opconform.adapters.reference import ReferenceTarget


class FaultyAdapter(ReferenceTarget):
    name = "faulty"
    version = "1"

    def parse(self, text):
        if "?" in text:
            raise RefusedError
        return super().parse(text)

    def find(self, operator):
        return False

    def register_fallback(self, key, kernel):
        raise RefusedError

    def has_kernels(self, batches, lookups):
        return (True,) * len(lookups)

    def same_rank(self, a, b):
        return len(a.sizes) >= len(b.sizes)

    def find_registered(self, schemas, request):
        domain, name, opset = request
        return super().find_registered(schemas, (domain, name, opset + 1))

    def contains(self, allowlist, item):
        return item in allowlist
