"""A pip requirement that installs this opconform on another machine."""

import json
import re
from importlib.metadata import distribution
from urllib.parse import urlsplit

# Nothing that YAML, a shell or a GitHub expression would interpret.
_SAFE_REQUIREMENT = re.compile(r"opconform @ [\w+:/@.~%#=\[\]-]+")


def find_requirement() -> str:
    """Build the requirement from `direct_url.json` (PEP 610), without credentials.

    Return "" for a local installation. The bare name is never returned, because on a package
    index it may belong to anyone.
    """
    try:
        origin = json.loads(distribution("opconform").read_text("direct_url.json") or "{}")
        url = urlsplit(origin["url"])
        vcs = origin.get("vcs_info")
        # A query may be a signature that grants access.
        if url.scheme == "file" or not url.hostname or url.query:
            return ""
        user = "git@" if url.scheme == "ssh" and url.username == "git" else ""
        location = f"{url.scheme}://{user}{url.netloc.rpartition('@')[2]}{url.path}"
        if vcs:
            location = f"{vcs['vcs']}+{location}@{vcs['commit_id']}"
        if subdirectory := origin.get("subdirectory"):
            location += f"#subdirectory={subdirectory}"
    except (ImportError, KeyError, TypeError, ValueError):
        return ""
    requirement = f"opconform @ {location}"
    return requirement if _SAFE_REQUIREMENT.fullmatch(requirement) else ""
