"""Doing what verify says makes its finding go away."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers import tiny
from helpers.damage import edit_json, flip_a_bit, rewrite
from hf_freeze import FreezeTopN, verify_checkpoint

KEY = "model.layers.1.mlp.up_proj.weight"
WEIGHTS = "m/model.safetensors"


def found(**options):
    return [finding for finding in verify_checkpoint("m", **options).findings if finding.severity != "note"]


def copy_from_base():
    rewrite(lambda tensors: load_file("base/model.safetensors") | tensors)


def rename(change):
    rewrite(lambda tensors: {change(key): tensor for key, tensor in tensors.items()})


def save_with_a_record():
    tiny.train(tiny.model(), FreezeTopN(2), max_steps=1).save_model("m")
    shutil.copy(WEIGHTS, "copy")


def damage_a_recorded_save():
    save_with_a_record()
    flip_a_bit(WEIGHTS, KEY)


def save_over_a_recorded_save():
    save_with_a_record()
    tiny.model(seed=1).save_pretrained("m")


def save_with_room_for(tokens):
    subject, words = tiny.model(), tiny.byte_tokenizer()
    words.add_tokens(["<a>", "<b>", "<c>"])
    subject.resize_token_embeddings(tokens(words))
    subject.save_pretrained("m")
    words.save_pretrained("m")


def add_a_tensor_to_the_base():
    rewrite(lambda tensors: tensors | {"mtp.weight": torch.ones(2, 2)}, "base/model.safetensors")


def delete_the_record():
    Path("m/hf_freeze.json").unlink()


# A code, the words of its fix, the damage, and what those words say.
CASES = [
    ("missing-keys", "copy these", lambda: rewrite(lambda tensors: tensors.__delitem__(KEY)), copy_from_base),
    ("wrapper-prefix", "Strip", lambda: rename("module.{}".format), lambda: rename(lambda key: key[len("module.") :])),
    (
        "stale-file",
        "Move model.safetensors away",
        lambda: tiny.model(seed=1).save_pretrained("m", max_shard_size="40KB"),
        lambda: shutil.move(WEIGHTS, "away"),
    ),
    (
        "not-quantized",
        "Delete quantization_config",
        lambda: edit_json("m/config.json", quantization_config={"quant_method": "gptq", "bits": 4}),
        lambda: tiny.config(architectures=["LlamaForCausalLM"]).save_pretrained("m"),
    ),
    (
        "tied-differs",
        '"tie_word_embeddings": false',
        lambda: edit_json("m/config.json", tie_word_embeddings=True),
        lambda: edit_json("m/config.json", tie_word_embeddings=False),
    ),
    (
        "extra-keys",
        "depth in config.json",
        lambda: edit_json("m/config.json", num_hidden_layers=3),
        lambda: edit_json("m/config.json", num_hidden_layers=4),
    ),
    ("vocabulary", "len(tokenizer)", lambda: save_with_room_for(lambda _: tiny.VOCAB), lambda: save_with_room_for(len)),
    ("changed", "another copy", damage_a_recorded_save, lambda: shutil.copy("copy", WEIGHTS)),
    ("changed", "delete hf_freeze.json", damage_a_recorded_save, delete_the_record),
    ("record-stale", "Delete hf_freeze.json", save_over_a_recorded_save, delete_the_record),
    ("lost-tensors", "copy them", add_a_tensor_to_the_base, copy_from_base),
]


@pytest.mark.parametrize(("code", "words", "damage", "follow"), CASES, ids=[case[0] for case in CASES])
def test_the_printed_fix_cures_its_finding(code, words, damage, follow):
    tiny.model().save_pretrained("base")
    tiny.model(seed=2).save_pretrained("m")
    options = dict(base="base") if code == "lost-tensors" else {}
    damage()
    assert any(finding.code == code and words in finding.fix for finding in found(**options)), found(**options)
    follow()
    assert not found(**options)
