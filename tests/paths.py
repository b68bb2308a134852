"""Locations in the repository."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parent
ROOT = TESTS_DIRECTORY.parent
