from pathlib import Path

import pytest
from injected_faults import torch_faults
from soak import sample_items

import opconform

# Enough to detect every fault with the default seed. More cases only add failures to shrink.
CASE_COUNT = 150


@pytest.mark.parametrize("name", sample_items(torch_faults.FAULTS, 6))
def test_injected_fault_fails_despite_builtin_baseline(name):
    fault = torch_faults.FAULTS[name]
    target = f"{Path(torch_faults.__file__)}:FaultyTorch"
    report = opconform.run(
        target,
        rule=fault.rule,
        option=f"fault={name}",
        baseline="builtin",
        cases=CASE_COUNT,
        jobs=1,
    )
    (result,) = report.results
    assert (report.exit_code, result.status) == (1, "failed")
    assert any(failure.known for failure in result.failures)
    if fault.is_masked_by_baseline:
        assert any("passed when the baseline" in failure.note for failure in result.failures)
