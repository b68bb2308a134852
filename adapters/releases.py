"""The range of runtime releases that an adapter supports, and messages for other versions."""

import re
from importlib import metadata

from msgspec import Struct
from packaging.version import Version

from opconform.reports.errors import UsageError

_OFFICIAL_BUILD_TAG = re.compile(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$")


def strip_build_tag(version: str) -> str:
    """Remove a hardware tag such as `+cpu` from `version`. Other tags identify a fork, and stay."""
    return _OFFICIAL_BUILD_TAG.sub("", version)


def get_installed_version(module: str) -> str:
    """Return the version of `module`, or "" if it is not installed.

    The module is not imported, because importing an unsupported release may fail.
    """
    try:
        return strip_build_tag(metadata.version(module))
    except metadata.PackageNotFoundError:
        # Slower lookup, for a distribution with a different name, such as onnxruntime-gpu.
        distributions = metadata.packages_distributions().get(module)
        return strip_build_tag(metadata.version(distributions[0])) if distributions else ""


def _parse_official_release(version: str) -> Version | None:
    """Parse `version`. Return None for a fork, a pre-release or an invalid version."""
    try:
        release = Version(version)
    except ValueError:
        return None
    return None if release.local or release.is_prerelease else release


def _get_major_minor(version: Version) -> tuple[int, int]:
    return version.major, version.minor


class ReleaseRange(Struct, frozen=True):
    """An inclusive range. Both bounds are tested, and each includes all its patch releases."""

    oldest: str
    newest: str

    def __str__(self) -> str:
        return f"{self.oldest} to {self.newest}"

    def require_supported(self, name: str, version: str) -> None:
        """Raise `UsageError` if `version` of the runtime `name` is official and below the range.

        A fork or a source build may have any version number, so it is never rejected.
        """
        release = _parse_official_release(version)
        if release and _get_major_minor(release) < _get_major_minor(Version(self.oldest)):
            raise UsageError(
                f"{name} {version} is too old: its adapter supports {self}, so use one of those"
            )

    def get_version_warning(self, name: str, version: str) -> str | None:
        """Return a warning if `version` of the runtime `name` is unofficial or above the range."""
        release = _parse_official_release(version)
        if not release:
            problem = "is not an official release"
        elif _get_major_minor(release) > _get_major_minor(Version(self.newest)):
            problem = "is newer than any tested release"
        else:
            return None
        return (
            f"{name} {version} {problem}, and its adapter supports {self}: "
            "a new failure may be a deliberate change."
        )
