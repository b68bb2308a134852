"""The allowlist suite: which operators, classes and features a selective build includes."""
