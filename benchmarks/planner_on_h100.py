"""The planner against runs that were recorded on an H100. It needs no GPU.

python benchmarks/planner_on_h100.py
"""

import json
import re
import statistics
import tempfile
from pathlib import Path

from hf_freeze import plan_memory

HERE = Path(__file__).parent
ROWS = [json.loads(line) for line in (HERE / "h100/memory.jsonl").read_text().splitlines()]
STEPS = [json.loads(line) for line in (HERE / "h100/steps.jsonl").read_text().splitlines()]
SHAPES = json.loads((HERE / "h100/shapes.json").read_text())
_KEYWORDS = {"frozen_layers": "n", "batch_size": "per_device_train_batch_size", "ranks": "gpus"}
_SHOWN_APART = ("model", "max_allocated", "max_reserved", "name", "step_seconds", "cache_is_filled")


def plan_for(row):
    given = {_KEYWORDS.get(key, key): value for key, value in row.items() if key not in _SHOWN_APART}
    if stage := given.pop("zero_stage", None):
        given["config"] = HERE.parent / f"examples/zero{stage}.json"
    if given.pop("fsdp_version", None):
        given["fsdp"] = "full_shard auto_wrap"
    with tempfile.TemporaryDirectory() as folder:
        # They ran under transformers 5, whose Trainer switches the key-value cache off.
        Path(folder, "config.json").write_text(json.dumps(SHAPES[row["model"]] | {"use_cache": False}))
        given = {"gpus": 1, "padded": False, "lora_targets": "all-linear", **given}
        return plan_memory(folder, gpu_memory="H100", rounding="nearest", **given)  # as those runs had it


def predicted_seconds(row):
    plan = plan_for(row)
    if row.get("cache_is_filled"):
        return float(re.search(r"cache is filled, a step takes (\S+) s", str(plan.assumptions))[1])
    return plan.step_seconds


def compare_times():
    for row in STEPS:
        measured, predicted = row["step_seconds"], predicted_seconds(row)
        print(f"{predicted / measured - 1:+6.1%} of {measured:5.3f} s  {row['name']}", flush=True)


def compare_memory():
    errors = []
    for row in ROWS:
        errors.append(plan_for(row).peak_tensor_bytes / row["max_allocated"] - 1)
        run = ", ".join(f"{key}={value}" for key, value in row.items() if key not in _SHOWN_APART)
        print(f"{errors[-1]:+6.1%} of {row['max_allocated'] / 2**30:4.1f} GiB  {row['model']}: {run}", flush=True)
    sizes = list(map(abs, errors))
    within = sum(size <= 0.05 for size in sizes)
    print(f"{within} of {len(sizes)} within 5%; median {statistics.median(sizes):.1%}; largest {max(sizes):.1%}")


if __name__ == "__main__":
    compare_times()
    compare_memory()
