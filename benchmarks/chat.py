"""Does the README's line teach a base model to chat? SmolLM2-135M in its published bf16, with Trainer's default rate.

    python benchmarks/chat.py --data gsm8k/train.jsonl --test gsm8k/test.jsonl

Each question is the user's turn, and the last line of its answer with the step before it is the assistant's.
"""

import argparse
import sys
import tempfile
import warnings
from contextlib import redirect_stdout

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from hf_freeze import FreezeTopN, FreezeWarning
from quality_run import GPU, loss_of, read_records

NAME, END = "HuggingFaceTB/SmolLM2-135M", "<|im_end|>"
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BATCH_SIZE, TEST_SAMPLES, PROMPTS, MOST_NEW_TOKENS = 4, 48, 16, 100
RUNS = {
    "default": lambda: [FreezeTopN(16)],
    "fp32 masters": lambda: [FreezeTopN(16, trainable_dtype="float32")],
}


def chats(path, count, tokenizer):
    samples = []
    for question, answer in read_records(path)[:count]:
        reply = "\n".join(answer.split("\n")[-2:])
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        prompt = tokenizer(tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True))
        ids, asked = tokenizer(tokenizer.apply_chat_template(turns, tokenize=False))["input_ids"], prompt["input_ids"]
        samples.append({"input_ids": ids, "labels": [-100] * len(asked) + ids[len(asked) :]})
    return samples


def tuned(callbacks, samples, tokenizer):
    """Train, save and load again in fp32. Returns the model, and how many warnings hf_freeze gave."""
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="auto", attn_implementation="sdpa" if GPU else "eager")
    settings = dict(per_device_train_batch_size=BATCH_SIZE, num_train_epochs=1, save_strategy="no", use_cpu=not GPU)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        arguments = TrainingArguments(folder, report_to=[], disable_tqdm=True, **settings)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), samples, callbacks=callbacks)
            trainer.train()
            trainer.save_model()
        saved = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(model.device)
    return saved, sum(warning.category is FreezeWarning for warning in caught)


@torch.no_grad()
def loss_on(model, samples):
    losses = [loss_of(model, {key: torch.tensor([ids]) for key, ids in sample.items()}) for sample in samples]
    return sum(loss.item() * tokens for loss, tokens in losses) / sum(tokens for _, tokens in losses)


def turns_ended(model, samples, tokenizer):
    """How many greedy answers stop at the end of a turn, by the saved generation config alone."""
    ended = 0
    for sample in samples:
        prompt = torch.tensor([sample["input_ids"][: sample["labels"].count(-100)]], device=model.device)
        answer = model.generate(prompt, max_new_tokens=MOST_NEW_TOKENS, do_sample=False, use_cache=True)[0]
        ended += len(answer) < prompt.numel() + MOST_NEW_TOKENS and tokenizer.decode(answer[-1:]) == END
    return ended


@torch.no_grad()
def ends_foreseen(model, samples, tokenizer):
    """After how many of the true answers the end of the turn is the likeliest token."""
    end = tokenizer.convert_tokens_to_ids(END)
    answered = [sample["input_ids"][: sample["labels"].index(end)] for sample in samples]
    return sum(int(model(torch.tensor([ids], device=model.device)).logits[0, -1].argmax()) == end for ids in answered)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--steps", type=int, default=100)
    asked = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>", chat_template=TEMPLATE)
    samples, test = chats(asked.data, asked.steps * BATCH_SIZE, tokenizer), chats(asked.test, TEST_SAMPLES, tokenizer)

    print(f"Untuned: {loss_on(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), test):.3f}")
    print(f"| Run | Test loss | Ends foreseen, of {TEST_SAMPLES} | Turns ended, of {PROMPTS} | Warnings |")
    print("|---|---|---|---|---|")
    for name, callbacks in RUNS.items():
        model, n_warnings = tuned(callbacks(), samples, tokenizer)
        foreseen, ended = ends_foreseen(model, test, tokenizer), turns_ended(model, test[:PROMPTS], tokenizer)
        print(f"| {name} | {loss_on(model, test):.3f} | {foreseen} | {ended} | {n_warnings} |", flush=True)


if __name__ == "__main__":
    main()
