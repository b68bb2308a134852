"""Twelve operators modelled on public bug reports fail, and their correct twins pass."""

import pytest
from paths import TESTS_DIRECTORY
from soak import IS_SOAK_RUN

import opconform
from opconform.conformance.ops.rules import get_operator_rules

CORPUS_DIRECTORY = TESTS_DIRECTORY / "operator_corpus"
REFERENCE = f"{CORPUS_DIRECTORY / 'reported_references.py'}:apply_identity_experts"
EXPECTED_RULES = {
    "apply_swiglu_v2": "ops.backward",
    "gather_conv_state_v1": "ops.large",
    "compute_linear_loss_v1": "ops.precision",
    "pack_segments_v1": "ops.backward",
    "multiply_rowwise_scaled_v2": "ops.fake",
    "apply_linear_v1": "ops.autocast",
    "quantize_rows_v1": "ops.finite",
    "attend_paged_v1": "ops.padding",
    "attend_latent_v1": "ops.large",
    "apply_identity_experts_v1": "ops.reference",
    "merge_attention_states_v2": "ops.overlap",
    "multiply_batched_v2": "ops.mutation",
}
# Other tests have injected faults for the other rules, and for `ops.large` only in Triton.
if not IS_SOAK_RUN:
    EXPECTED_RULES = {name: rule for name, rule in EXPECTED_RULES.items() if rule == "ops.large"}


@pytest.mark.usefixtures("limit_shrinking")
def test_each_reported_fault_is_found():
    """Outside a soak run, each pair of twins runs only under the rule that tells them apart."""
    settings = {
        f"reported::{name[:-1]}?": {
            "reason": "time",
            "skip-rules": [*get_operator_rules().keys() - {rule_id}],
        }
        for name, rule_id in EXPECTED_RULES.items()
    }
    report = opconform.check_operators(
        CORPUS_DIRECTORY / "reported_ops.py",
        op=[f"{name[:-1]}?" for name in EXPECTED_RULES],
        **({"reference": REFERENCE} if IS_SOAK_RUN else {"operators": settings, "cases": 60}),
    )
    failing = {(result.subject, result.rule) for result in report.results if result.is_failing}
    assert failing == {(f"reported::{name}", rule_id) for name, rule_id in EXPECTED_RULES.items()}
