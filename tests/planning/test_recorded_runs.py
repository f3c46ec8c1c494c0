"""The planner against runs that were recorded on an H100."""

import statistics

import pytest

from helpers import tiny
from hf_freeze.planning.memory.run_memory import ALLOCATOR_SHARE
from planner_on_h100 import ROWS, plan_for


@pytest.mark.slow
@pytest.mark.skipif(not tiny.V5, reason="they ran under transformers 5")
def test_nine_in_ten_are_within_5_percent_and_none_is_past_15():
    errors = sorted(abs(plan_for(row).peak_tensor_bytes / row["max_allocated"] - 1) for row in ROWS)
    assert sum(error <= 0.05 for error in errors) >= 0.9 * len(ROWS) and errors[-1] <= 0.15, errors


@pytest.mark.parametrize("key", ["load_in_4bit", "use_liger_kernel", "attn_implementation"])
def test_the_runs_of_small_cards_are_within_5_percent(key):
    row = next(row for row in ROWS if key in row)
    plan = plan_for(row)
    assert plan.peak_tensor_bytes == pytest.approx(row["max_allocated"], rel=0.05) and not plan.not_modelled


@pytest.mark.slow
@pytest.mark.skipif(not tiny.V5, reason="they ran under transformers 5")
@pytest.mark.parametrize(
    "run",
    [{"model": "qwen2.5-0.5b", "bf16": False}, {"model": "gpt2-large"}, {"model": "tinyllama-1.1b", "padded": True}],
    ids=["grouped queries in fp32", "autocast's fp32 operators", "padding"],
)
def test_what_only_one_run_shows_is_within_5_percent(run):
    (row,) = (row for row in ROWS if run.items() <= row.items())
    assert plan_for(row).peak_tensor_bytes == pytest.approx(row["max_allocated"], rel=0.05)


def test_the_overhead_covers_what_the_allocator_reserved_in_most_runs():
    shares = [row["max_reserved"] / row["max_allocated"] - 1 for row in ROWS]
    assert statistics.median(shares) <= ALLOCATOR_SHARE <= statistics.quantiles(shares)[-1]
