"""Small data files in the forms that people have, and tiny models with and without a chat template."""

import json
from pathlib import Path

from helpers import tiny

END = "<|im_end|>"
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


# From a question, its answer and a wrong one.
FORMS = {
    "texts": lambda q, a, _: {"text": f"{q} {a}"},
    "chats": lambda q, a, _: {"messages": [user(q), assistant(a)]},
    "ShareGPT": lambda q, a, _: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "Alpaca": lambda q, a, _: {"instruction": q, "input": "", "output": a},
    "questions": lambda q, a, _: {"question": q, "answer": a},
    "completions": lambda q, a, _: {"prompt": q, "completion": f" {a}"},
    "chat completions": lambda q, a, _: {"prompt": [user(q)], "completion": [assistant(a)]},
    "plain pairs": lambda q, a, wrong: {"prompt": q, "chosen": f" {a}", "rejected": f" {wrong}"},
    "chat pairs": lambda q, a, wrong: {"prompt": [user(q)], "chosen": [assistant(a)], "rejected": [assistant(wrong)]},
    "whole pairs": lambda q, a, wrong: {"chosen": [user(q), assistant(a)], "rejected": [user(q), assistant(wrong)]},
}


def rows_of(form, rows=40):
    return [FORMS[form](f"say {index}{'!' * (index % 5)}", f"it is {index}", "no") for index in range(rows)]


def write_rows(rows, path="data.jsonl"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write(form, rows=40, path="data.jsonl"):
    return write_rows(rows_of(form, rows), path)


def write_gsm8k(records, form):
    """Write questions with the last step of each answer and its result, as "chats" or as "pairs"."""
    answers = ["\n".join(answer.split("\n")[-2:]) for _, answer in records]
    make = FORMS["chats" if form == "chats" else "chat pairs"]
    return write_rows(make(question, answers[i], answers[i - 1]) for i, (question, _) in enumerate(records))


def tiny_model(kind, folder="m", **changes):
    """Save a "base" model, a "chat" model, or a "base with a template" whose two tokens have the same rows."""
    tokenizer = tiny.byte_tokenizer()
    if kind != "base":
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", END]})
        tokenizer.chat_template = CHATML
    if kind == "chat":
        tokenizer.eos_token = END
    sizes = dict(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=4096)
    model = tiny.model("llama", **sizes | changes)
    if kind == "base with a template":
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            module.weight.data[-1] = module.weight.data[-2]
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
