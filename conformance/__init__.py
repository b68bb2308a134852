"""The conformance suites. Each subpackage holds one suite's contract, rules and oracle."""
