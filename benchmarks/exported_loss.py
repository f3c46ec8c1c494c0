"""Does an export keep the fall in test loss that its run achieved?

    python benchmarks/exported_loss.py --data gsm8k/train.jsonl --test gsm8k/test.jsonl

Each run trains in fp32 on the answers, from a base that is published in bf16. Every model is tested in fp32.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainingArguments

from hf_freeze import FreezeTopN
from hf_freeze.cli import main as hf_freeze
from quality_run import GPU, BatchTrainer, Job, loss_of, splits

ROUNDINGS = {"default": [], "nearest": ["--rounding", "nearest"]}
BASES = {"dequantized": ["--merge_into", "dequantized"], "original": ["--merge_into", "original"]}
# The method, its rate, and the flags of each export.
RUNS = [("last four layers", 2e-5, ROUNDINGS), ("LoRA", 2e-5, ROUNDINGS), ("QLoRA", 1e-3, BASES)]


def loaded(name, method=None):
    options = dict(dtype=torch.float32, attn_implementation="sdpa" if GPU else "eager")
    if method == "QLoRA":
        in_4_bits = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        options |= dict(quantization_config=BitsAndBytesConfig(**in_4_bits), device_map=0 if GPU else "cpu")
    model = AutoModelForCausalLM.from_pretrained(name, **options)
    if method in ("LoRA", "QLoRA"):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    return model


def train(model, method, rate, batches, folder):
    settings = dict(per_device_train_batch_size=1, num_train_epochs=1, remove_unused_columns=False, use_cpu=not GPU)
    settings |= dict(learning_rate=rate, save_strategy="no", report_to=[], disable_tqdm=True)
    freezing = FreezeTopN(0 if "LoRA" in method else -4, lint=False)
    arguments = TrainingArguments(folder, **settings)
    trainer = BatchTrainer(model, arguments, lambda batches: batches[0], batches, callbacks=[freezing])
    trainer.train()
    trainer.save_model()


@torch.no_grad()
def test_loss(model, batches):
    """In training mode, since on a CPU bitsandbytes evaluates in bf16. These models have no dropout."""
    losses = [loss_of(model.train(), batch) for batch in batches]
    return sum(loss.item() * tokens for loss, tokens in losses) / sum(tokens for _, tokens in losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--methods", nargs="+", default=[method for method, _, _ in RUNS])
    parser.add_argument("--tokens", type=int, default=20_000)
    asked = parser.parse_args()

    batches, _validation, test = splits(Job(asked.model, "answers", [asked.data, asked.test], asked.tokens))
    print(f"{asked.model}: {len(batches)} steps; test loss {test_loss(loaded(asked.model), test):.3f} before")
    for method, rate, exports in (run for run in RUNS if run[0] in asked.methods):
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            model = loaded(asked.model, method)
            train(model, method, rate, batches, folder)
            losses = {"trained": test_loss(model, test)}
            for label, flags in exports.items():
                assert hf_freeze(["export", folder, str(Path(folder, label)), *flags]) == 0
                losses[label] = test_loss(loaded(Path(folder, label)), test)
        print(f"{method} at {rate:g}: {', '.join(f'{label} {loss:.3f}' for label, loss in losses.items())}", flush=True)


if __name__ == "__main__":
    main()
