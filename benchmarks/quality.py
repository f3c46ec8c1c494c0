"""Does freezing cost quality? Test loss of untuned, full, frozen and LoRA fine-tunes on one token budget.

    python benchmarks/quality.py --data train.jsonl --test test.jsonl --out out/quality

Each line of a file is a JSON object; the loss is taken on --answer_key, given --prompt_key. Every method searches for
its learning rate on the first seed, and the best on a validation split is repeated on the other seeds. Finished runs
are kept in --out, so an interrupted benchmark carries on.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

MORE_RATES = 3


def read_samples(path, options, tokenizer):
    samples = []
    for number, line in enumerate(Path(path).read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            prompt = tokenizer(f"{record[options.prompt_key]}\n" if options.prompt_key else "")["input_ids"]
            answer = tokenizer(record[options.answer_key], add_special_tokens=False)["input_ids"]
        except (ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path}:{number}: {error!r}. See --prompt_key and --answer_key.") from error
        answer.append(tokenizer.eos_token_id)
        if len(prompt) + len(answer) <= options.max_length:
            samples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return samples


def first_tokens(samples, budget):
    chosen = []
    for sample in samples:
        budget -= len(sample["input_ids"])
        if budget < 0:
            break
        chosen.append(sample)
    return chosen


def loss_per_token(model, samples):
    import torch

    model.eval()
    total = tokens = 0
    with torch.no_grad():
        for sample in samples:
            batch = {key: torch.tensor([value], device=model.device) for key, value in sample.items()}
            scored = int((batch["labels"][:, 1:] != -100).sum())
            total += model(**batch).loss.item() * scored
            tokens += scored
    return total / tokens


def run(options, method, rate, seed):
    """One fine-tune, in a process of its own so that its peak memory is its own."""
    import torch
    import transformers

    from hf_freeze import freeze

    torch.set_num_threads(options.threads)
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False
    samples = read_samples(options.data, options, tokenizer)
    random.Random(0).shuffle(samples)
    validation, pool = samples[: options.validation_samples], samples[options.validation_samples :]
    test = read_samples(options.test, options, tokenizer)[: options.test_samples]
    random.Random(seed).shuffle(pool)
    if method == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    elif method.startswith("frozen"):
        freeze(model, int(method.partition("-")[2]))

    gpu = torch.cuda.is_available()
    # Processor time, unlike the wall clock, does not depend on what else the machine runs.
    clock = time.perf_counter if gpu else time.process_time
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=options.batch_size,
            num_train_epochs=1,
            learning_rate=rate,
            warmup_steps=2,
            seed=seed,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=not gpu,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=first_tokens(pool, options.tokens))
        started = clock()
        if method != "untuned":
            trainer.train()
        seconds = clock() - started
    peak = torch.cuda.max_memory_allocated() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": seconds,
        "peak_bytes": peak,
        "trainable": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "validation_loss": loss_per_token(model, validation) if seed == 0 else None,
        "test_loss": loss_per_token(model, test),
    }


def stored_run(options, method, rate, seed):
    path = options.out / f"{method}_{rate:g}_{seed}.json"
    design = ("model", "data", "test", "prompt_key", "answer_key", "tokens", "batch_size", "max_length")
    settings = {name: str(getattr(options, name)) for name in (*design, "validation_samples", "test_samples")}
    if not path.exists() or json.loads(path.read_text())["settings"] != settings:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            result = process.submit(run, options, method, rate, seed).result()
        path.write_text(json.dumps({**result, "settings": settings}))
    return json.loads(path.read_text())


def best_rate(options, method):
    """The rate with the least validation loss. While that is the lowest or highest tried, one beyond it is tried."""
    rates = sorted(options.lora_rates if method == "lora" else options.rates)
    for _ in range(MORE_RATES + 1):
        best = min(rates, key=lambda rate: stored_run(options, method, rate, 0)["validation_loss"])
        if len(rates) == 1 or best not in (rates[0], rates[-1]):
            break
        rates = sorted([*rates, float(f"{best * (0.32 if best == rates[0] else 3.2):.0e}")])
    return best


def measure(options, method):
    if method == "untuned":
        return {"method": method, "rate": None, "runs": [{**stored_run(options, method, 0, 0), "trainable": 0}]}
    best = best_rate(options, method)
    runs = [stored_run(options, method, best, seed) for seed in range(options.seeds)]
    return {"method": method, "rate": best, "runs": runs}


def summary(row):
    losses = [run["test_loss"] for run in row["runs"]]
    return {
        "loss": statistics.mean(losses),
        "spread": statistics.stdev(losses) if len(losses) > 1 else 0.0,
        "gib": statistics.mean(run["peak_bytes"] for run in row["runs"]) / 2**30,
        "seconds": statistics.mean(run["seconds"] for run in row["runs"]),
    }


def table(rows):
    lines = ["| Method | Trainable | Rate | Test loss | Peak memory | Training time |", "|---|---|---|---|---|---|"]
    for row in rows:
        figures = summary(row)
        if row["rate"] is None:
            lines.append(f"| {row['method']} | | | {figures['loss']:.3f} | | |")
        else:
            lines.append(
                f"| {row['method']} | {row['runs'][0]['trainable'] / 1e6:.1f} M | {row['rate']:g} | "
                f"{figures['loss']:.3f} ± {figures['spread']:.3f} | {figures['gib']:.2f} GiB | "
                f"{figures['seconds']:.0f} s |"
            )
    return "\n".join(lines)


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, key, label in zip(panels, ("gib", "seconds"), ("peak memory (GiB)", "training time (s)"), strict=True):
        for row in rows:
            figures = summary(row)
            if row["rate"] is None:
                panel.axhline(figures["loss"], color="grey", linestyle=":", label=row["method"])
            else:
                panel.errorbar(figures[key], figures["loss"], figures["spread"], fmt="o", label=row["method"])
        panel.set(xlabel=label, xlim=(0, panel.get_xlim()[1] * 1.05))
    panels[0].set_ylabel("test loss per token")
    panels[0].legend(loc="center left")
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", required=True, help="JSONL to train and validate on")
    parser.add_argument("--test", required=True, help="JSONL to test on")
    parser.add_argument("--prompt_key", default="question", help="'' for plain text")
    parser.add_argument("--answer_key", default="answer")
    parser.add_argument("--frozen", type=int, nargs="+", default=[15, 26])
    parser.add_argument("--tokens", type=int, default=12_000, help="training tokens in each run")
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--max_length", type=int, default=320, help="longer samples are left out")
    parser.add_argument("--validation_samples", type=int, default=32)
    parser.add_argument("--test_samples", type=int, default=64)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 3e-4])
    parser.add_argument("--lora_rates", type=float, nargs="+", default=[1e-3, 3e-3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--threads", type=int, default=1, help="threads in each run")
    parser.add_argument("--out", type=Path, default=Path("out/quality"))
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    methods = ["untuned", "full", *(f"frozen-{n}" for n in options.frozen), "lora"]
    with ThreadPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(lambda method: measure(options, method), methods))
    plot(rows, options.out / "quality.png")
    print(table(rows))


if __name__ == "__main__":
    main()
