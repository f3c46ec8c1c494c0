"""Which layers should train? Test loss of the last layers, spaced layers and LoRA, at equal trainable parameters.

    python benchmarks/quality.py --data gsm8k/train.jsonl --test gsm8k/test.jsonl

The tasks are the answers in those files, and Python's documentation as plain text. Each method searches for its own
learning rate on a validation split, and the best is repeated on further seeds. Finished runs are kept in --runs, so an
interrupted benchmark carries on, and several copies of the command share the work.
The last rows of each table are at the rates that `hf-freeze plan` writes.

The text is in blocks of 176 tokens. A run is 45,000 tokens in batches of 4, in bf16 with fp32 master weights and no
dropout. Only full tuning trains the embeddings and head. The rate is the best on 24 validation samples, in steps of
about 3; for spaced layers and LoRA, with the first quarter frozen. The test loss is on 64 other samples. The plot has
peak live tensors with gradient checkpointing, and processor time without, which varied by up to half.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
import transformers
from filelock import FileLock, Timeout
from huggingface_hub import snapshot_download
from xxhash import xxh3_64_hexdigest

from hf_freeze.planning.recipes.learning_rates import Method, supervised_rate
from hf_freeze.planning.weight_size import weight_size
from quality_run import Job, fine_tune, peak_memory

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
UNTUNED, FULL, LAST = "untuned", "full", "last layers"
SPACED, SPACED_LATE = "spaced", "spaced, first quarter frozen"
LORA, LORA_LATE = "LoRA", "LoRA, first quarter frozen"
FIRST_RATE = {FULL: 3e-4, LAST: 1e-3, SPACED_LATE: 1e-3, LORA_LATE: 3e-3}
SEARCHED_AS = {SPACED: SPACED_LATE, LORA: LORA_LATE}  # a method's rate is sought where its runs are shortest
# Giving memory back and faulting it in again would take a fifth of a run.
ONE_CORE = {
    "OMP_NUM_THREADS": "1",
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1",
}
REPEATED = (LAST, SPACED_LATE, LORA)  # the manual's advice rests on these


def methods(job):
    """About an eighth of the layers train, and at least three. LoRA's rank gives it as many parameters."""
    depth = transformers.AutoConfig.from_pretrained(job.model).num_hidden_layers
    layers, quarter = max(3, round(depth / 8)), depth // 4
    jobs = {UNTUNED: job, FULL: job, LAST: replace(job, n=depth - layers)}
    for name, n in ((SPACED, 0), (SPACED_LATE, quarter)):
        jobs[name] = replace(job, n=n, train_every=(depth - 1 - n) // (layers - 1))
    return jobs | {LORA: replace(job, lora_layers=layers), LORA_LATE: replace(job, n=quarter, lora_layers=layers)}


def as_planned(jobs):
    """The runs that a recipe gives, once the model's weights are on this disk."""
    model = jobs[FULL].model
    snapshot_download(model, allow_patterns=["config.json", "model*.safetensors*"])
    weights = weight_size(model, transformers.AutoConfig.from_pretrained(model))
    recipes = {
        FULL: (jobs[FULL], Method.FULL),
        SPACED_LATE: (jobs[SPACED_LATE], Method.FEW_LAYERS),
        f"{LORA}, rank 16": (replace(jobs[LORA], lora_rank=16), Method.LORA),
    }
    return {name: replace(job, rate=supervised_rate(method, weights).value) for name, (job, method) in recipes.items()}


class Runs:
    """Finished runs, a line each."""

    def __init__(self, path, locks, waits):
        """Without `waits`, a run that another process has taken raises Timeout."""
        self.path, self.locks, self.timeout = path, locks, -1 if waits else 0

    @staticmethod
    def key(job, work):
        data = [xxh3_64_hexdigest(Path(file).read_bytes()) for file in job.files]
        return {"work": work.__name__, **asdict(job), "files": data}

    def finished(self, job, work=fine_tune):
        lines = self.path.read_text("utf-8-sig").splitlines() if self.path.exists() else []
        key = self.key(job, work)
        return next((result for result in map(json.loads, lines) if result["job"] == key), None)

    def __call__(self, job, work=fine_tune, **arguments):
        key = self.key(job, work)
        with FileLock(self.locks / xxh3_64_hexdigest(json.dumps(key).encode()), timeout=self.timeout):
            if not self.finished(job, work):
                with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("forkserver")) as process:
                    result = process.submit(work, job, **arguments).result()
                with self.path.open("a") as file:
                    file.write(json.dumps({"job": key, **result}) + "\n")
        return self.finished(job, work)


def best_rate(run, job, first):
    """Walks from the best so far, or from `first`, until both neighbours are worse."""
    if not any(run.finished(replace(job, rate=rate)) for rate in RATES):
        run(replace(job, rate=first))
    while True:
        results = {index: run.finished(replace(job, rate=rate)) for index, rate in enumerate(RATES)}
        least, best = min((result["validation_loss"], index) for index, result in results.items() if result)
        untried = [index for index in (best - 1, best + 1) if index in results and not results[index]]
        if not untried:
            return RATES[best]
        run(replace(job, rate=RATES[untried[0]]), to_beat=least)


def measure(run, jobs, method, seeds):
    searched = SEARCHED_AS.get(method, method)
    rate = 0 if method == UNTUNED else best_rate(run, jobs[searched], FIRST_RATE[searched])
    runs = [run(replace(jobs[method], rate=rate, seed=seed)) for seed in range(seeds if method in REPEATED else 1)]
    losses = [result["test_loss"] for result in runs]
    row = {**runs[0], "rate": rate, "losses": losses, "test_loss": statistics.mean(losses)}
    if method == UNTUNED:
        return row
    # Every rate takes the same work, so the quickest run is the least disturbed.
    timed = [*runs, *filter(None, (run.finished(replace(jobs[method], rate=other)) for other in RATES))]
    return (
        row
        | {"seconds": min(result["seconds"] for result in timed)}
        | run(replace(jobs[method], rate=1e-4), peak_memory)
    )


def table(rows, planned, run):
    untuned, full = rows[UNTUNED]["test_loss"], rows[FULL]["test_loss"]
    lines = ["| Method | Layers | Trainable | Rate | Test loss | Of full's gain | Memory | Time |", "|---" * 8 + "|"]
    lines.append(f"| {UNTUNED} | | | | {untuned:.3f} | | | |")
    for method, row in ((method, row) for method, row in rows.items() if method != UNTUNED):
        losses, kept = ", ".join(f"{loss:.3f}" for loss in row["losses"]), untuned - row["test_loss"]
        lines.append(
            f"| {method} | {row['layers']} | {row['trainable'] / 1e6:.1f} M | {row['rate']:g} | {losses} | "
            f"{kept / (untuned - full):.0%} | {row['peak_bytes'] / 2**30:.2f} GiB | {row['seconds']:.0f} s |"
        )
    for method, job in planned.items():
        loss = run(job)["test_loss"]
        lines.append(
            f"| {method}, as planned | | | {job.rate:g} | {loss:.3f} | {(untuned - loss) / (untuned - full):.0%} | | |"
        )
    return "\n".join(lines)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(results), 6.2), layout="constrained")
    columns = figure.subplots(2, len(results), sharey="col", squeeze=False).T
    axes = (("peak_bytes", 2**30, "peak memory (GiB)"), ("seconds", 1, "training time (s)"))
    for (title, rows), panels in zip(results.items(), columns, strict=True):
        for panel, (key, unit, label) in zip(panels, axes, strict=True):
            for method, marker in zip(list(rows)[1:], "*sDdoP", strict=True):
                losses = rows[method]["losses"]
                panel.plot([rows[method][key] / unit] * len(losses), losses, marker, markersize=8, label=method)
            panel.set(xlabel=label, ylabel="test loss", xlim=(0, panel.get_xlim()[1] * 1.05))
        panels[0].set_title(title)
    figure.legend(*columns[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
    parser.add_argument("--tasks", nargs="+", choices=["answers", "text"], default=["answers", "text"])
    parser.add_argument("--data", required=True, help="JSONL with a question and an answer a line")
    parser.add_argument("--test", required=True, help="the same, to test on")
    parser.add_argument("--tokens", type=int, default=0 if torch.cuda.is_available() else 45_000, help="0: an epoch")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("out/quality"))
    parser.add_argument("--runs", type=Path, help="default: runs.jsonl in --out")
    options = parser.parse_args()
    store = partial(Runs, options.runs or options.out / "runs.jsonl", options.out / "locks")
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ |= ONE_CORE
    multiprocessing.set_forkserver_preload(["quality_run"])
    files = {"answers": [options.data, options.test], "text": []}
    studies = {
        f"{Path(model).name}, {task}": methods(Job(model, task, files[task], options.tokens))
        for task in options.tasks
        for model in options.models
    }
    # First whatever no other copy is at, and every first seed before any second.
    for seeds, _, jobs in product((1, options.seeds), range(2), studies.values()):
        for method in jobs:
            with suppress(Timeout):
                measure(store(waits=False), jobs, method, seeds)
    run = store(waits=True)
    results = {title: {m: measure(run, jobs, m, options.seeds) for m in jobs} for title, jobs in studies.items()}
    plot(results, options.out / "quality.png")
    for title, rows in results.items():
        print(f"{title}:\n\n{table(rows, as_planned(studies[title]), run)}\n")


if __name__ == "__main__":
    main()
