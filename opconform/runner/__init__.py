"""The runner: it takes targets, rules and options, and produces a report."""
