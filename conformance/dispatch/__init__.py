"""The dispatch suite: registration, release, calls and kernel choice."""
