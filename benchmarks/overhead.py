"""What hf_freeze adds to a step, on a model of 80 layers so narrow that little else is left to time.

python benchmarks/overhead.py [--rounds 5]
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import statistics
import tempfile
import time

import torch
import transformers

from hf_freeze import FreezeTopN

DEPTH, FROZEN = 80, 76
STEPS = 128  # in an epoch; the first epoch warms up
SIZES = dict(hidden_size=32, intermediate_size=64, num_attention_heads=4, vocab_size=128, num_hidden_layers=DEPTH)
VARIANTS = {
    "plain": lambda: [],
    "default": lambda: [FreezeTopN(FROZEN)],
    "streamed": lambda: [FreezeTopN(FROZEN, stream_weights=True)],
}


class Clock(transformers.TrainerCallback):
    """Notes the processor time of all threads at the end of each step."""

    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.process_time())


def freeze_by_hand(model):
    """Leave a stock Trainer the least that a step can cost: no graph and no checkpoint in the frozen layers."""
    if hasattr(model, "_require_grads_hook"):
        model.disable_input_require_grads()
    for module in (model.model.embed_tokens, *model.model.layers[:FROZEN]):
        module.requires_grad_(False)
        module.gradient_checkpointing = False


def step_seconds(variant):
    """The mean time of a step of 1 x 16 tokens."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if variant == "plain":
        freeze_by_hand(model)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(128, (STEPS, 16))]
    clock, silence = Clock(), io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
        settings = dict(num_train_epochs=2, per_device_train_batch_size=1, save_strategy="no", use_cpu=True)
        arguments = transformers.TrainingArguments(out, report_to=[], disable_tqdm=True, **settings)
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[*VARIANTS[variant](), clock]).train()
    # A whole epoch, since a streamed run does the work of a window of steps in its first.
    return (clock.ends[-1] - clock.ends[STEPS - 1]) / STEPS


def one_round():
    """Each variant's time for a step. They share one core, so that a change in the machine's speed hits all alike."""
    with multiprocessing.get_context("fork").Pool(len(VARIANTS)) as pool:
        return dict(zip(VARIANTS, pool.map(step_seconds, VARIANTS, chunksize=1), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rounds = [one_round() for _ in range(parser.parse_args().rounds)]
    for variant in VARIANTS:
        milliseconds = 1000 * statistics.median(times[variant] for times in rounds)
        ratios = sorted(times[variant] / times["plain"] for times in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{variant:9} {milliseconds:5.1f} ms a step, {statistics.median(ratios):.2f} times plain ({spread})")
