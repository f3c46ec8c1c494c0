"""How much of fp32's fall in test loss does a bf16 model keep, with each way to round its updates?

    python benchmarks/rounding.py --data gsm8k/train.jsonl --test gsm8k/test.jsonl

The last four layers train on the answers. Every run starts from the same bf16 values, and is tested in fp32.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout

import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_freeze import FreezeTopN
from quality_run import GPU, BatchTrainer, Job, loss_of, splits

MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]


def loaded(name, dtype):
    attention = "sdpa" if GPU else "eager"  # the faster
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation=attention)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):  # no sample is seen twice
            module.p = 0.0
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def tuned(model, batches, rate, rounding=None):
    settings = dict(per_device_train_batch_size=1, num_train_epochs=1, remove_unused_columns=False, use_cpu=not GPU)
    settings |= dict(learning_rate=rate, save_strategy="no", report_to=[], disable_tqdm=True)
    freezing = FreezeTopN(-4, rounding=rounding, verify=False, lint=False)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        arguments = TrainingArguments(folder, **settings)
        BatchTrainer(model, arguments, lambda batches: batches[0], batches, callbacks=[freezing]).train()
    return model


@torch.no_grad()
def loss_in_fp32(model, batches):
    losses = [loss_of(model.float().eval(), batch) for batch in batches]
    return sum(loss.item() * tokens for loss, tokens in losses) / sum(tokens for _, tokens in losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rates", nargs="+", type=float, default=[2e-5, 1e-4])
    parser.add_argument("--tokens", type=int, default=45_000)
    asked = parser.parse_args()

    print("| Model | Rate | Steps | fp32's test loss | Share kept: default | nearest |\n|---|---|---|---|---|---|")
    for name in asked.models:
        batches, _validation, test = splits(Job(name, "answers", [asked.data, asked.test], asked.tokens))
        before = loss_in_fp32(loaded(name, torch.float32), test)
        for rate in asked.rates:
            after = loss_in_fp32(tuned(loaded(name, torch.float32), batches, rate), test)
            cells = [name, f"{rate:g}", str(len(batches)), f"{before:.3f} to {after:.3f}"]
            for rounding in (None, "nearest"):
                in_bf16 = loss_in_fp32(tuned(loaded(name, torch.bfloat16), batches, rate, rounding), test)
                cells.append(f"{(before - in_bf16) / (before - after):.1%}")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
