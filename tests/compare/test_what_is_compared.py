"""`hf-freeze compare` scores the save and the base that were meant, or says that it cannot."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from helpers import data_files, tiny
from helpers.comparing import base, compared, tune
from helpers.data_files import assistant, user
from hf_freeze import FreezeTopN
from hf_freeze.cli import main
from hf_freeze.config.job_data import Example, Kind
from hf_freeze.data.files.text_format import TextFormat

DATA = ["--data", "texts.jsonl"]


@pytest.fixture(autouse=True)
def texts():
    data_files.write_rows([{"text": "some text"}, {"text": "other words"}], "texts.jsonl")


def other_model(folder):
    tiny.model(seed=1, initializer_range=1.0).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)


def refusal(capsys, *words):
    assert main(["compare", *words]) == 2
    return capsys.readouterr().err


def test_all_scores_the_final_model_though_a_checkpoint_is_the_best():
    ranked = dict(eval_data=tiny.samples(), eval_strategy="steps", eval_steps=2, metric_for_best_model="loss")
    tune(base(), max_steps=3, save_strategy="best", greater_is_better=True, **ranked)
    *_, checkpoint, final = compared("out", "--all", *DATA)["results"]
    assert (checkpoint["step"], final["step"]) == (2, 3) and final["loss"] != checkpoint["loss"]
    assert "out stands for out/checkpoint-2" in compared("out", *DATA)["findings"][0]["message"]


def test_an_export_is_not_compared_with_what_has_replaced_its_base(capsys):
    tune(base())
    assert main(["export", "out", "served"]) == 0
    other_model("base")
    assert "is not the model that was trained on" in refusal(capsys, "served", *DATA)


def test_a_base_must_be_sound_and_whole(capsys):
    tune(tiny.with_lora(base()), FreezeTopN(0))
    shutil.copytree("base", "headless")
    weights = load_file("base/model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, "headless/model.safetensors", {"format": "pt"})
    assert "lm_head.weight" in refusal(capsys, "base", "--base", "headless", *DATA)
    assert "is no whole model" in refusal(capsys, "base", "--base", "out", *DATA)


def test_an_adapter_stays_on_its_own_base_beside_another():
    tune(tiny.with_lora(base()), FreezeTopN(0))
    Path("out/hf_freeze.json").unlink()
    other_model("other")
    own, beside = (compared("out", *DATA, *more)["results"][0] for more in ([], ["--base", "other"]))
    assert own["loss"] == beside["loss"] and own["base_loss"] != beside["base_loss"]
    Path("base").rename("moved")
    found = compared("out", *DATA, "--base", "moved")
    assert found["results"][0]["loss"] == own["loss"] and "was put on moved" in found["findings"][0]["message"]


def test_a_token_without_an_embedding_is_named(capsys):
    base()
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(tiny.VOCAB)] + ["text"])
    tokenizer.save_pretrained("base")
    assert "has embeddings for" in refusal(capsys, "base", "--base", "base", *DATA)


def test_every_answer_is_scored_under_a_template_that_writes_the_last_one_otherwise():
    tokenizer = AutoTokenizer.from_pretrained(data_files.tiny_model("chat"))
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{% if loop.last and m.role == 'assistant' %}hm{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    chat = Example(Kind.CHATS, [], [user("one"), assistant("first"), user("two"), assistant("second")])
    encoded = TextFormat(tokenizer).encode(chat, 1000)
    scored = tokenizer.decode([encoded.ids[place] for place in encoded.scored])
    assert scored.replace(" ", "") == "first<|im_end|>hmsecond<|im_end|>"


def test_a_card_of_ones_own_keeps_only_the_newest_comparison():
    tune(base())
    Path("out/README.md").write_text("# Mine\n")
    assert main(["export", "out", "once", *DATA]) == main(["export", "once", "twice", "--base", "base", *DATA]) == 0
    assert Path("twice/README.md").read_text().count("| texts.jsonl |") == 1


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_base_whose_pickle_holds_code_is_refused_as_unsound(capsys):
    weights = base().state_dict()
    shutil.copytree("base", "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(weights | {"extra": MakesAFolder()}, "pickled/pytorch_model.bin")
    assert "The base is not sound" in refusal(capsys, "base", "--base", "pickled", *DATA)
    assert not Path("ran").exists()


def test_a_card_says_that_the_vocabularies_differ():
    model = base()
    model.resize_token_embeddings(tiny.VOCAB + 4)
    tune(model, FreezeTopN(0))
    assert main(["export", "out", "served", *DATA]) == 0
    assert "The two vocabularies differ" in Path("served/README.md").read_text()
