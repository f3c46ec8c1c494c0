"""Frozen weights are written once, and each checkpoint still stands alone."""

import os
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.damage import flip_a_bit
from helpers.folders import SAVING, new_bytes, trainable_bytes
from hf_freeze import FreezeTopN, verify_checkpoint


@pytest.mark.parametrize(("kind", "tied"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_a_slim_checkpoint_adds_only_what_trains_and_stands_alone(kind, tied):
    def build():
        return tiny.model(kind, tie_word_embeddings=tied)

    run = tiny.train(build(), FreezeTopN(2, slim_checkpoints=True), **SAVING)
    assert new_bytes("out/checkpoint-6", "out/checkpoint-4") == pytest.approx(trainable_bytes(run.model), rel=0.05)
    assert verify_checkpoint("out").findings == []
    resumed = tiny.train(
        build(), FreezeTopN(2, slim_checkpoints=True), resume="out/checkpoint-2", folder="again", **SAVING
    )
    tiny.assert_same_weights(resumed.model, run.model)
    assert new_bytes("again/checkpoint-4", "out/checkpoint-2") == pytest.approx(trainable_bytes(run.model), rel=0.05)
    shutil.copytree("out/checkpoint-6", "copy")
    shutil.rmtree("out")
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("copy"), run.model)


def test_slim_with_rotation_the_best_model_and_no_links(monkeypatch):
    def refuse(*_):
        raise OSError("no links on this disk")

    monkeypatch.setattr(os, "link", refuse)
    settings = dict(eval_data=tiny.samples(4), eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
    settings |= dict(metric_for_best_model="loss", greater_is_better=True, save_total_limit=1, **SAVING)
    reference = tiny.train(tiny.by_hand(tiny.model(), *tiny.llama_prefix()), folder="plain", **settings)
    tiny.assert_same_run(tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=True), **settings), reference)
    assert verify_checkpoint("out").verdict == "ok"


def test_a_damaged_shared_shard_is_written_afresh_and_nothing_writes_through_a_link():
    def damage(**_):
        flip_a_bit(next(Path("out/checkpoint-2").glob("model-frozen*")), "model.embed_tokens.weight")

    tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=True), tiny.on("save", damage, step=2), **SAVING)
    assert list(verify_checkpoint("out").checkpoints.values()) == ["corrupt", "ok", "ok"]
    tiny.model(seed=3).save_pretrained("out/checkpoint-6", max_shard_size="90KB")
    tiny.train(tiny.model(seed=4), FreezeTopN(2, slim_checkpoints=True), **{**SAVING, "save_steps": 6})
    assert verify_checkpoint("out/checkpoint-4").findings == []


def test_a_weight_that_the_user_froze_and_updates_is_saved_as_it_is():
    subject = tiny.by_hand(tiny.model(), "model.norm")
    average = tiny.on("step_end", lambda model, **_: model.model.norm.weight.data.add_(0.1), step=3)
    with tiny.warned() as warnings:
        tiny.train(subject, FreezeTopN(2, slim_checkpoints=True), average, **SAVING)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6"), subject)
    assert len(warnings) == 1 and "Check that this is meant" in warnings[0]


def test_what_cannot_be_slimmed_is_saved_in_full_and_says_so():
    with tiny.warned() as warnings:
        tiny.train(tiny.with_lora(tiny.model()), FreezeTopN(2, slim_checkpoints=True), **SAVING)
    assert "saved in full" in warnings[0] and verify_checkpoint("out").verdict == "ok"
