"""Runs that stock Trainer finishes rightly are not stopped, and their saves are not called corrupt."""

import errno
import os
import shutil
import types
from importlib import import_module
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from helpers import tiny
from helpers.folders import SAVING, folders
from hf_freeze import FreezeError, FreezeTopN, VerifyCheckpoints, verify_checkpoint


def by_hand(subject=None):
    return tiny.by_hand(subject or tiny.model(), *tiny.llama_prefix())


def test_a_model_saved_under_a_checkpoints_name_is_sound_and_resume_passes_it_by():
    run = tiny.train(tiny.model(), FreezeTopN(2), **SAVING)
    for name in ("checkpoint-6", "checkpoint-9"):
        run.save_model(f"out/{name}")
    assert verify_checkpoint("out").findings == []
    assert tiny.train(tiny.model(), FreezeTopN(2), resume=True, **{**SAVING, "max_steps": 8}).state.global_step == 8
    assert "checkpoint-9" in folders()
    os.truncate("out/checkpoint-6/optimizer.pt", 100)
    assert verify_checkpoint("out/checkpoint-6").verdict == "corrupt"


def test_another_runs_files_are_not_judged():
    for folder in ("out", "out/checkpoint-2"):
        Path(folder, "old_lora").mkdir(parents=True)
        Path(folder, "global_step2").mkdir()
        Path(folder, "old_lora/adapter_config.json").write_text("{}")
        for name in ("optimizer.pt", "rng_state_3.pth", "global_step2/zero_pp_rank_3_mp_rank_00_optim_states.pt"):
            Path(folder, name).write_text("cut short")
    with tiny.warned() as warnings:
        tiny.train(tiny.model(), FreezeTopN(2), save_only_model=True, **SAVING).save_model()
    assert not warnings and verify_checkpoint("out").findings == []


def test_frozen_weights_that_an_average_rounded_are_a_warning():
    def average(model, **_):
        for weight in model.parameters():
            weight.data = weight.data.clone().mul_(0.999).add_(weight.data, alpha=0.001)

    with tiny.warned() as warnings:
        run = tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=True), tiny.on("step_end", average), **SAVING)
    assert len(warnings) == 1 and "frozen-changed" in warnings[0]
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6"), run.model)
    assert verify_checkpoint("out", base=tiny.saved_model()).verdict == "ok"


def test_weights_that_a_subclass_swaps_in_for_the_save_are_the_ones_compared():
    class Swapping(Trainer):
        def _save_checkpoint(self, model, trial):
            model.lm_head.weight.data *= 2
            super()._save_checkpoint(model, trial)
            model.lm_head.weight.data /= 2

    assert tiny.train(tiny.model(), FreezeTopN(2), kind=Swapping, **SAVING).state.global_step == 6


def with_banned_tokens():
    subject = tiny.model()
    subject.lm_head.bias = torch.nn.Parameter(torch.zeros(tiny.VOCAB), requires_grad=False)
    subject.lm_head.bias.data[:3] = -torch.inf
    return subject


def with_an_unused_nan():
    subject = tiny.model()
    subject.model.embed_tokens.weight.data[-1] = torch.nan
    return subject


def with_a_zero_matrix():
    subject = tiny.model()
    subject.model.layers[1].mlp.up_proj.weight.data.zero_()
    return subject


@pytest.mark.parametrize("build", [with_banned_tokens, with_an_unused_nan, with_a_zero_matrix])
def test_what_the_model_held_from_the_start_is_no_damage(build):
    with tiny.warned() as warnings:
        tiny.train(build(), FreezeTopN(2), **{**SAVING, "max_steps": 2}).save_model()
        tiny.train(build(), FreezeTopN(2), resume=True, **SAVING)
    assert not warnings and verify_checkpoint("out").verdict == "ok"


def test_a_weight_that_turns_to_nan_still_stops_the_run():
    spoil = tiny.on("step_end", lambda model, **_: model.lm_head.bias.data[5].fill_(torch.nan), 2)
    with pytest.raises(FreezeError, match="non-finite"):
        tiny.train(with_banned_tokens(), FreezeTopN(2), spoil, **SAVING)


@pytest.mark.parametrize(("first", "then"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_slim_run_resumes_in_another_dtype(first, then):
    tiny.train(tiny.model().to(first), FreezeTopN(2, slim_checkpoints=True), **{**SAVING, "max_steps": 2})
    run = tiny.train(tiny.model().to(then), FreezeTopN(2, slim_checkpoints=True), resume=True, **SAVING)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6", dtype="auto"), run.model)


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth"])
@pytest.mark.parametrize("resume", [True, "out/checkpoint-4"])
def test_a_resume_without_optional_state_goes_ahead_with_a_warning(name, resume):
    def resumed(build, *callbacks):
        shutil.rmtree("out", ignore_errors=True)
        tiny.train(build(), *callbacks, **{**SAVING, "max_steps": 4})
        os.remove(f"out/checkpoint-4/{name}")
        return tiny.train(build(), *callbacks, resume=resume, **SAVING)

    with tiny.warned() as warnings:
        tiny.assert_same_run(resumed(tiny.model, FreezeTopN(2)), resumed(by_hand))
    assert name in warnings[0] and "resumes all the same" in warnings[0]


@pytest.mark.parametrize("callback", [VerifyCheckpoints, lambda: FreezeTopN(2)])
@pytest.mark.parametrize("resume", ["checkpoint-2", "checkpoint-4"])
def test_gradual_unfreezing_with_an_optimizer_over_every_weight_trains_and_resumes(callback, resume):
    def thaw(model, state, **_):
        model.model.layers[1].requires_grad_(state.global_step >= 3)

    def run_with(folder, *callbacks, resume=None):
        subject = tiny.model() if any(isinstance(item, FreezeTopN) for item in callbacks) else by_hand()
        run = tiny.trainer(subject, *callbacks, tiny.on("step_begin", thaw), folder=folder, **SAVING)
        run.optimizer = torch.optim.AdamW(subject.parameters(), lr=1e-2)
        run.train(resume)
        return run

    twin = run_with("twin")
    with tiny.warned() as warnings:
        tiny.assert_same_run(run_with("out", callback()), twin)
        tiny.assert_same_weights(run_with("again", callback(), resume=f"out/{resume}").model, twin.model)
        tiny.assert_same_weights(run_with("again", callback(), resume=f"twin/{resume}").model, twin.model)
    assert not [text for text in warnings if "never-moved" not in text]


def test_a_checkpoint_that_cannot_be_checked_is_resumed_and_not_renamed(monkeypatch, capsys):
    expected = tiny.train(tiny.model(), FreezeTopN(2), **SAVING)
    shutil.rmtree("out/checkpoint-6")
    real = Path.open

    def closed(path, *args, **kwargs):
        if path.name == "model.safetensors":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", closed)
    tiny.assert_same_weights(tiny.train(tiny.model(), FreezeTopN(2), resume=True, **SAVING).model, expected.model)
    assert folders() == ["checkpoint-2", "checkpoint-4", "checkpoint-6"] and "not checked" in capsys.readouterr().err


@pytest.mark.parametrize("slim", [False, True])
def test_a_disk_with_no_rename_takes_every_save(slim, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for owner in (os, Path):
        for name in ("rename", "replace"):
            monkeypatch.setattr(owner, name, refuse)
    run = tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=slim), **SAVING)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6"), run.model)
    assert verify_checkpoint("out").findings == [] and Path("out/checkpoint-6/hf_freeze.json").exists()


@pytest.fixture
def hub(monkeypatch):
    """A folder in place of a repository. As on the Hub, a push adds and replaces files, and deletes none."""

    def upload_folder(*_, folder_path, path_in_repo="", ignore_patterns=(), **__):
        shutil.copytree(
            folder_path,
            Path("hub", path_in_repo),
            ignore=shutil.ignore_patterns(*ignore_patterns or ()),
            dirs_exist_ok=True,
        )
        return types.SimpleNamespace(done=lambda: True)

    def create_repo(*_, **__):
        return types.SimpleNamespace(repo_id="someone/model")

    for owner in (huggingface_hub.HfApi, import_module("transformers.trainer")):
        for stand_in in (upload_folder, create_repo):
            monkeypatch.setattr(owner, stand_in.__name__, stand_in, raising=False)
    monkeypatch.setattr(Trainer, "create_model_card", lambda *_, **__: None)
    return Path("hub")


@pytest.mark.parametrize(("strategy", "is_slim"), [("every_save", False), ("checkpoint", False), ("end", True)])
def test_slim_checkpoints_leave_no_stale_shard_on_the_hub(strategy, is_slim, hub):
    settings = dict(push_to_hub=True, hub_strategy=strategy, **SAVING)
    with tiny.warned() as warnings:
        run = tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=True), **settings)
        run.save_model()
    assert [path.name for path in hub.glob("model*")] == ["model.safetensors"]
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained(hub), run.model)
    assert bool(list(Path("out").glob("*/model-frozen*"))) == is_slim == (not warnings)
