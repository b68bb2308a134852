"""The rejections which show that a device cannot run an operator, whatever the call."""

from opconform.conformance.ops.kernel_errors import DEVICE_LIMITS, MISSING_KERNEL
from opconform.fuzz.operators.corpus import Corpus

_MAX_MISSING_KERNEL_CALLS = 100


def find_device_limit(corpus: Corpus) -> str:
    """Return the message of a rejection that only this device has, or an empty string."""
    messages = (site.example_message for site in corpus.rejection_sites.values())
    return next((message for message in messages if message.startswith(DEVICE_LIMITS)), "")


def needs_missing_kernel(corpus: Corpus) -> bool:
    """Return whether so many calls have reached a missing kernel that a search should end."""
    return any(
        site.hit_count >= _MAX_MISSING_KERNEL_CALLS
        for site in corpus.rejection_sites.values()
        if site.example_message.startswith(MISSING_KERNEL)
    )
