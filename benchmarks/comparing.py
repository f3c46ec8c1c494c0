"""`hf-freeze compare` on SmolLM2-135M: what it shows of a low and a high rate, and its cost beside a plain loop.

    python benchmarks/comparing.py --data gsm8k/train.jsonl --test gsm8k/test.jsonl --out out/comparing

The last 14 layers train on GSM8K's chats. The ordinary text is Python's documentation. What is in --out is kept.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

HERE = Path(__file__).resolve().parent
NAME = "HuggingFaceTB/SmolLM2-135M"
RATES = {"low": 1e-4, "high": 3e-3}
STEPS, BATCH_SIZE, TEST_SAMPLES, TEXT_CHARACTERS = 30, 4, 100, 40_000


def write_data(options):
    chats = Path(options.test).read_text("utf-8-sig").splitlines()[:TEST_SAMPLES]
    Path("gsm8k.jsonl").write_text("\n".join(chats))
    Path("python.txt").write_text(topics["specialnames"][:TEXT_CHARACTERS])


def samples_in(path, count):
    """Each chat's tokens, with labels for its answer."""
    from transformers import AutoTokenizer

    from hf_freeze.config.plain_template import plain_template
    from quality_run import read_records

    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>", chat_template=plain_template(False))
    samples = []
    for question, answer in read_records(path)[:count]:
        prompt = f"### Human:\n{question}\n\n### Assistant:\n"
        ids, asked = (tokenizer(text)["input_ids"] for text in (prompt + answer + tokenizer.eos_token, prompt))
        samples.append({"input_ids": ids, "labels": [-100] * len(asked) + ids[len(asked) :]})
    return samples, tokenizer


def tune(folder, data):
    import torch
    from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

    from hf_freeze import FreezeTopN

    samples, tokenizer = samples_in(data, STEPS * BATCH_SIZE)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="bfloat16", attn_implementation="eager")
    settings = dict(learning_rate=RATES[folder], per_device_train_batch_size=BATCH_SIZE, num_train_epochs=1)
    settings |= dict(warmup_steps=3, save_strategy="no", report_to=[], use_cpu=not torch.cuda.is_available())
    collator, arguments = DataCollatorForSeq2Seq(tokenizer), TrainingArguments(folder, **settings)
    trainer = Trainer(model, arguments, collator, samples, processing_class=tokenizer, callbacks=[FreezeTopN(16)])
    trainer.train()
    trainer.save_model()


def evaluate_plainly(*names):
    """Print each model's loss on the chats, with one of them in memory at a time."""
    import torch
    from transformers import AutoModelForCausalLM

    samples, _ = samples_in("gsm8k.jsonl", TEST_SAMPLES)
    losses = []
    for name in names:
        model, total, tokens = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), 0, 0
        for sample in samples:
            scored = len(sample["labels"]) - sample["labels"].count(-100)
            with torch.no_grad():
                total += scored * model(**{key: torch.tensor([ids]) for key, ids in sample.items()}).loss.item()
            tokens += scored
        losses.append(total / tokens)
        del model
    print(json.dumps(losses))


def measured(*words):
    """Run a process. Return what it printed, its processor seconds and its peak resident bytes."""
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, text=True)
    printed = process.stdout.read()
    _, _, usage = os.wait4(process.pid, 0)
    return printed, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def in_own_process(call):
    return measured("-c", f"import sys; sys.path.insert(0, {str(HERE)!r}); import comparing; comparing.{call}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, type=os.path.abspath)
    parser.add_argument("--test", required=True, type=os.path.abspath)
    parser.add_argument("--out", type=Path, default=Path("out/comparing"))
    parser.add_argument("--only", choices=["table", "cost"])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.chdir(options.out)
    write_data(options)
    for folder in RATES:
        if not Path(folder, "config.json").exists():
            in_own_process(f"tune({folder!r}, {options.data!r})")

    if options.only != "cost":
        print(measured("-m", "hf_freeze", "compare", *RATES, "--data", "gsm8k.jsonl", "python.txt")[0], flush=True)
    if options.only != "table":
        plain, plain_seconds, plain_bytes = in_own_process(f"evaluate_plainly('low', {NAME!r})")
        ours, seconds, n_bytes = measured("-m", "hf_freeze", "compare", "low", "--data", "gsm8k.jsonl", "--json")
        result = json.loads(ours)["results"][0]
        print(f"Losses: {result['loss']:.5f} and {result['base_loss']:.5f}; plainly {plain.strip()}")
        print(f"Time: {seconds:.0f} s against {plain_seconds:.0f} s, {seconds / plain_seconds:.2f} times")
        print(f"Peak RAM: {n_bytes / 1e9:.2f} GB against {plain_bytes / 1e9:.2f} GB, {n_bytes / plain_bytes:.2f} times")


if __name__ == "__main__":
    main()
