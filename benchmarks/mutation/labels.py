"""The labels in `excluded.toml`, which exclude surviving mutants from the score."""

import re
import tomllib
from pathlib import Path


class Labels:
    def __init__(self):
        data = tomllib.loads(Path(__file__).with_name("excluded.toml").read_text())
        self.classes = data["classes"]
        self._patterns = []
        for group in data["group"]:
            if group["class"] not in self.classes or not group["reason"]:
                raise SystemExit(f"a group needs a known class and a reason: {group}")
            for text in group["mutants"]:
                pattern = re.compile(".*".join(map(re.escape, text.split("%%"))))
                self._patterns.append((text, pattern, group["class"]))

    def find_class(self, name, is_reached):
        """Return the class of the first label that matches the mutant `name`, or None.

        A "message" label applies only if `is_reached`: an error that no case triggers is a gap in
        the rules.
        """
        for _, pattern, class_name in self._patterns:
            if (is_reached or class_name != "message") and pattern.fullmatch(name):
                return class_name
        return None

    def list_stale_patterns(self, names):
        """Return the patterns that match none of the mutant `names`."""
        return [
            text for text, pattern, _ in self._patterns if not any(map(pattern.fullmatch, names))
        ]
