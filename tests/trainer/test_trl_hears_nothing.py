"""TRL's usual runs, with SmolLM2's real tokenizers, get no warning; and a fault in one of them is still told."""

import pytest
from transformers import AutoTokenizer

from helpers import tiny
from helpers.alarms import alarms, told
from hf_freeze import FreezeTopN

pytestmark = [pytest.mark.hub, pytest.mark.slow]
PAIRS = [(f"What is {index} and {index}?", f"It is {2 * index}" + ", truly" * index + ".") for index in range(24)]


def says(role, text):
    return [{"role": role, "content": text}]


ROWS = {
    "text": [{"text": f"{question} {answer}"} for question, answer in PAIRS],
    "chat": [{"messages": says("user", question) + says("assistant", answer)} for question, answer in PAIRS],
    "completion": [{"prompt": question, "completion": f" {answer}"} for question, answer in PAIRS],
    "chat completion": [
        {"prompt": says("user", question), "completion": says("assistant", answer)} for question, answer in PAIRS
    ],
    "pairs": [{"prompt": question, "chosen": f" {answer}", "rejected": " No."} for question, answer in PAIRS],
    "labelled": [
        {"prompt": question, "completion": f" {answer}", "label": len(answer) % 2 > 0} for question, answer in PAIRS
    ],
    "prompts": [{"prompt": question} for question, _ in PAIRS],
}


def tokenizer_of(name):
    return AutoTokenizer.from_pretrained(tiny.from_hub(f"HuggingFaceTB/SmolLM2-135M{name}"))


def training(method, rows, words, *callbacks, **changes):
    """A function that trains a tiny model with this tokenizer's vocabulary, and saves it."""
    import trl
    from datasets import Dataset

    special = dict(bos_token_id=words.bos_token_id, eos_token_id=words.eos_token_id, pad_token_id=words.pad_token_id)
    tiny.model(vocab_size=len(words), num_hidden_layers=2, **special).save_pretrained("base")
    words.save_pretrained("base")
    settings = dict(bf16=False, max_steps=2, per_device_train_batch_size=8, **changes)
    rewards = {"reward_funcs": lambda completions, **_: list(map(len, completions))} if method == "GRPO" else {}

    def train():
        arguments = tiny.arguments(kind=getattr(trl, f"{method}Config"), **settings)
        data = Dataset.from_list(ROWS[rows])
        run = getattr(trl, f"{method}Trainer")(
            "base", args=arguments, train_dataset=data, callbacks=[FreezeTopN(0), *callbacks], **rewards
        )
        run.train()
        run.save_model()

    return train


@pytest.mark.parametrize(
    ("method", "rows", "name", "changes"),
    [
        ("SFT", "text", "", {}),
        ("SFT", "completion", "", {}),
        ("SFT", "text", "", dict(packing=True, max_length=64)),
        ("SFT", "text", "", dict(packing=True, max_length=32, packing_strategy="wrapped")),
        ("SFT", "chat", "-Instruct", {}),
        ("SFT", "chat", "-Instruct", dict(max_length=48)),
        ("SFT", "chat completion", "-Instruct", {}),
        ("SFT", "chat", "-Instruct", dict(packing=True, max_length=128)),
        ("SFT", "chat completion", "-Instruct", dict(padding_free=True, max_length=None)),
        ("DPO", "pairs", "-Instruct", {}),
        ("KTO", "labelled", "-Instruct", {}),
        ("GRPO", "prompts", "-Instruct", dict(num_generations=2, max_completion_length=4)),
    ],
)
def test_a_usual_run_hears_nothing(method, rows, name, changes, capsys):
    assert not told(training(method, rows, tokenizer_of(name), **changes))
    assert "not-checked" not in capsys.readouterr().err


@pytest.mark.parametrize("changes", [{}, dict(packing=True, max_length=128), dict(padding_free=True, max_length=None)])
def test_a_base_model_with_a_borrowed_template_is_told_until_trl_gets_the_end_token(changes):
    words = tokenizer_of("")
    words.chat_template = tokenizer_of("-Instruct").chat_template
    # A recent TRL adds the template's end of turn to the model's stop tokens by itself.
    as_before = tiny.on("train_begin", lambda model, **_: model.generation_config.update(eos_token_id=0))
    assert alarms(training("SFT", "chat", words, as_before, **changes)) == {"stop-token-missing"}
    assert not told(training("SFT", "chat", words, eos_token="<|im_end|>", **changes))
