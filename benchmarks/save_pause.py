"""How long a checkpoint holds up training, beside a stock Trainer's.

python benchmarks/save_pause.py [--layers 12] [--saves 5]
"""

import argparse
import statistics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

from hf_freeze import FreezeTopN, freeze


class Stopwatch(TrainerCallback):
    """From the end of a step to the start of the next, which takes in all that a save does."""

    def __init__(self):
        self.pauses, self.ended = [], None

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ended = time.perf_counter()

    def on_step_begin(self, *_, **__):
        self.pauses += [time.perf_counter() - self.ended] if self.ended else []


def pauses(options, **freezing):
    sizes = dict(hidden_size=2048, intermediate_size=8192, num_attention_heads=16, vocab_size=8000)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_hidden_layers=options.layers), dtype="bfloat16")
    watch, ids = Stopwatch(), torch.arange(4)
    callbacks = [watch, FreezeTopN(-2, lint=False, **freezing)] if freezing else [watch]
    if not freezing:
        freeze(model, -2)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        settings = dict(max_steps=options.saves + 1, save_steps=1, save_total_limit=1, per_device_train_batch_size=1)
        arguments = TrainingArguments(folder, report_to=[], use_cpu=not torch.cuda.is_available(), **settings)
        Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 99, callbacks=callbacks).train()
    return watch.pauses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="of 134 MB each; the last two train")
    parser.add_argument("--saves", type=int, default=6)
    parser.add_argument("--folder", help="on the disk to measure")
    options = parser.parse_args()
    variants = {"stock Trainer": {}, "verified": {"verify": True}, "verified and slim": {"slim_checkpoints": True}}
    results = {name: pauses(options, **freezing) for name, freezing in variants.items()}
    stock = statistics.median(results["stock Trainer"][1:])
    print("| Save | First (s) | Later (s) | Against stock |\n|---|---|---|---|")
    for name, (first, *later) in results.items():
        print(f"| {name} | {first:.2f} | {statistics.median(later):.2f} | {statistics.median(later) / stock:.2f} |")


if __name__ == "__main__":
    main()
