"""What does stochastic rounding cost on a GPU? Llama-3-8B's shape, random weights, 16 frozen, 16,384 tokens a step.

python benchmarks/rounding_speed.py
"""

import gc
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

from hf_freeze import FreezeTopN

SHAPE = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32)
SHAPE |= dict(num_key_value_heads=8, vocab_size=128256, use_cache=False)
LENGTH, BATCH_SIZE, ACCUMULATED, STEPS, WARM_UP = 2048, 2, 4, 8, 2


class Clock(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def measure(rounding):
    """The median seconds of a step, and the peak GiB of tensors."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16)
    rows = torch.randint(3, SHAPE["vocab_size"], (STEPS * ACCUMULATED * BATCH_SIZE, LENGTH))
    data, clock = [{"input_ids": row, "labels": row} for row in rows], Clock()
    settings = dict(per_device_train_batch_size=BATCH_SIZE, gradient_accumulation_steps=ACCUMULATED, max_steps=STEPS)
    settings |= dict(bf16=True, gradient_checkpointing=True, save_strategy="no", report_to=[], disable_tqdm=True)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        callbacks = [FreezeTopN(16, rounding=rounding), clock]
        Trainer(model, TrainingArguments(folder, **settings), train_dataset=data, callbacks=callbacks).train()
    seconds = statistics.median(end - start for start, end in pairwise(clock.times[WARM_UP - 1 :]))
    return seconds, torch.cuda.max_memory_allocated() / 2**30


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("| Rounding | Step (s) | VRAM (GiB) |\n|---|---|---|")
    for rounding in ("nearest", "stochastic") * 2:
        print("| {} | {:.3f} | {:.1f} |".format(rounding, *measure(rounding)), flush=True)
