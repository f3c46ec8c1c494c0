"""During training a bad save is caught when it is written, and never costs the last good one."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Trainer

from helpers import tiny
from helpers.damage import flip_a_bit, spoiling
from helpers.folders import KEEPING_ONE, folders
from hf_freeze import FreezeError, FreezeTopN, VerifyCheckpoints, verify_checkpoint


@pytest.mark.parametrize("callback", [lambda: FreezeTopN(2), VerifyCheckpoints])
def test_a_corrupt_save_stops_the_run_and_keeps_the_last_good_one(callback):
    run = tiny.trainer(tiny.model(), callback(), kind=spoiling(4), **KEEPING_ONE)
    run.args.push_to_hub = True
    with pytest.raises(FreezeError, match=r"(?s)checkpoint-4 is corrupt.*checkpoint-2 is kept.*truncated"):
        run.train()
    assert folders() == ["_corrupt-checkpoint-4", "checkpoint-2"] and run.pushed == ["checkpoint-2"]
    assert verify_checkpoint("out").verdict == "ok"


def test_on_corrupt_warn_goes_on_and_the_best_checkpoint_is_a_sound_one():
    best = dict(eval_data=tiny.samples(), eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
    with tiny.warned() as warnings:
        run = tiny.train(
            tiny.model(), FreezeTopN(2), VerifyCheckpoints("warn"), kind=spoiling(6), **KEEPING_ONE, **best
        )
    assert "checkpoint-6 is corrupt" in warnings[0]
    assert Path(run.state.best_model_checkpoint).name == "checkpoint-4"
    assert folders() == ["_corrupt-checkpoint-6", "checkpoint-4"]


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_rotation_is_trainers_own(limit):
    settings = {**KEEPING_ONE, "save_steps": 1, "save_total_limit": limit, "eval_strategy": "steps", "eval_steps": 1}
    settings |= dict(
        eval_data=tiny.samples(4), load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True
    )
    reference = tiny.train(tiny.by_hand(tiny.model(), *tiny.llama_prefix()), folder="plain", **settings)
    run = tiny.train(tiny.model(), FreezeTopN(2), **settings)
    assert folders() == folders("plain")
    tiny.assert_same_run(run, reference)


def scaling(name, factor):
    def tamper(model, **_):
        matrices = [weight for key, weight in model.named_parameters() if name in key and weight.ndim > 1]
        matrices[-1].data.mul_(factor)

    return tiny.on("step_end", tamper, step=4)


@pytest.mark.parametrize(("kind", "name"), [("llama", "layers.0.mlp.up_proj"), ("mixtral", "layers.1.")])
def test_a_frozen_weight_that_changes_in_memory_is_a_warning(kind, name):
    with tiny.warned() as warnings:
        tiny.train(tiny.model(kind), FreezeTopN(2), scaling(name, 1.0001), **KEEPING_ONE)
    assert len(warnings) == 1 and "frozen-changed" in warnings[0] and folders() == ["checkpoint-6"]


def test_a_weight_that_blows_up_stops_the_run():
    with pytest.raises(FreezeError, match="blown-up"):
        tiny.train(tiny.model(), FreezeTopN(2), scaling("lm_head", 240), **KEEPING_ONE)
    assert "checkpoint-2" in folders()


@pytest.mark.parametrize("key", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_a_weight_that_changes_on_its_way_to_the_disk_stops_the_run(key):
    spoil = spoiling(4, lambda folder: flip_a_bit(folder / "model.safetensors", key))
    with pytest.raises(FreezeError, match="not-as-in-memory"):
        tiny.train(tiny.model(), FreezeTopN(2), kind=spoil, **KEEPING_ONE)
    assert "checkpoint-2" in folders()


def test_matrices_that_never_move_are_a_warning_and_norms_in_bf16_are_not():
    with tiny.warned() as warnings:
        tiny.train(tiny.model(), VerifyCheckpoints(), learning_rate=0.0, **KEEPING_ONE)
    assert len(warnings) == 1 and "never-moved" in warnings[0]
    with tiny.warned() as warnings:
        run = tiny.train(tiny.model().bfloat16(), FreezeTopN(2, rounding="nearest"), learning_rate=3e-4, **KEEPING_ONE)
    assert not warnings and (run.model.model.norm.weight == 1).all()


def test_an_adapter_is_verified_though_an_earlier_model_lies_beside_it():
    tiny.train(tiny.model(), FreezeTopN(2), **{**KEEPING_ONE, "save_total_limit": None})
    spoil = spoiling(4, lambda folder: os.truncate(folder / "adapter_model.safetensors", 99))
    with tiny.warned() as warnings, pytest.raises(FreezeError, match="checkpoint-4 is corrupt"):
        tiny.train(tiny.with_lora(tiny.model()), FreezeTopN(2), kind=spoil, **{**KEEPING_ONE, "save_total_limit": None})
    report = verify_checkpoint("out/checkpoint-2")
    assert "side by side" in warnings[0] and (report.verdict, tiny.codes(report.findings)) == ("ok", {"stale-file"})
    assert verify_checkpoint("out/_corrupt-checkpoint-4").verdict == "corrupt"


def test_a_subclass_with_an_older_releases_rotation_keeps_the_last_good_one():
    class Older(spoiling(4)):
        def _rotate_checkpoints(self, *args, **kwargs):
            super()._rotate_checkpoints(*args, **kwargs)

    with pytest.raises(FreezeError, match="checkpoint-2 is kept"):
        tiny.train(tiny.model(), FreezeTopN(2), kind=Older, **KEEPING_ONE)


def test_a_stream_saved_by_epoch_gets_no_warning_about_the_disk():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(tiny.samples(4))

    with tiny.warned() as warnings:
        tiny.train(tiny.model(), FreezeTopN(2), data=Stream(), save_strategy="epoch")
    assert not warnings and folders()


def test_the_final_save_is_verified_and_recorded():
    run = tiny.train(tiny.model(), FreezeTopN(2))
    run.save_model("final")
    assert Path("final/hf_freeze.json").exists() and verify_checkpoint("final").findings == []
    run.model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(FreezeError, match="(?s)saved in final is corrupt.*non-finite"):
        run.save_model("final")


def test_a_disk_that_cannot_hold_the_checkpoints_is_a_warning(monkeypatch):
    tiny.train(tiny.model(), FreezeTopN(2), folder="measure", **KEEPING_ONE)
    one = sum(path.stat().st_size for path in Path("measure/checkpoint-6").iterdir())
    for free, expected in ((1.5 * one, 1), (2.2 * one, 0)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: type("Usage", (), {"free": free}))
        with tiny.warned() as warnings:
            tiny.train(tiny.model(), FreezeTopN(2), folder=f"out{expected}", **KEEPING_ONE)
        assert sum("disk-space" in text for text in warnings) == expected


def test_an_optimizer_of_unknown_size_is_not_counted_as_adam_against_the_disk(monkeypatch):
    class Stateless(Trainer):
        def create_optimizer(self, *_, **__):
            self.optimizer = torch.optim.SGD([weight for weight in self.model.parameters() if weight.requires_grad])
            return self.optimizer

    settings = dict(kind=Stateless, optim="galore_adamw", **KEEPING_ONE)
    tiny.train(tiny.model(), FreezeTopN(2), folder="measure", **settings)
    one = sum(path.stat().st_size for path in Path("measure/checkpoint-6").iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 2.2 * one}))
    with tiny.warned() as warnings:
        tiny.train(tiny.model(), FreezeTopN(2), **settings)
    assert not any("disk-space" in text for text in warnings)


def test_a_link_that_leads_nowhere_is_handed_on_to_the_checkpoint_that_replaces_its_own():
    settings = dict(max_steps=2, save_strategy="steps", save_steps=2)
    tiny.train(tiny.model(), FreezeTopN(2), **settings)
    Path("out/checkpoint-2/notes").symlink_to("gone")
    tiny.train(tiny.model(), FreezeTopN(2), **settings)
    assert Path("out/checkpoint-2/notes").is_symlink() and folders() == ["checkpoint-2"]
