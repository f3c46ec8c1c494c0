"""A good run prints a few lines and one summary, and every wrapper that it adds can be listed and removed."""

import gc
import re
import weakref

import pytest
from transformers import PreTrainedModel, Trainer

from helpers import tiny
from helpers.batches import padding, ragged
from helpers.folders import SAVING
from helpers.models import from_bf16
from helpers.streaming import streamed
from hf_freeze import FreezeTopN, VerifyCheckpoints
from hf_freeze.models.patching import active_patches
from hf_freeze.trainer import entry_points, summary


def printed(capsys):
    return capsys.readouterr().err.splitlines()


def test_a_good_run_prints_a_few_lines_at_its_start_and_one_at_its_end(capsys):
    at_start = []
    note = tiny.on("step_end", lambda **_: at_start.extend(printed(capsys)), 1)
    run = tiny.train(tiny.model(), FreezeTopN(2), note, **SAVING)
    (last,) = printed(capsys)
    memory = r"GPU memory [\d.]+ [KMG]iB; peak host" if tiny.GPU else "host"
    prediction = r"( \([\d,]+ predicted for the \S+\))?" if tiny.GPU else ""  # if the planner has answered by then
    assert len(at_start) == 5 and re.fullmatch(
        rf"hf_freeze: finished: trained layers 2-3 \(18,592 parameters\); peak {memory} memory [\d.]+ [KMG]iB; "
        rf"[\d,]+ tokens a second{prediction}; verified checkpoint-6, checkpoint-4, checkpoint-2",
        last,
    )
    run.save_model()
    assert printed(capsys) == ["hf_freeze: verified the model in out"]


@pytest.mark.parametrize("options", [{}, {"stream_weights": True}, {"cache_dir": "cache"}], ids=str)
def test_one_garbage_collection_frees_the_weights_of_a_finished_run(options):
    run = tiny.train(from_bf16(), FreezeTopN(2, **options), bf16=True, **SAVING)
    run.model.itself = [run.model]  # a cycle, as many models have
    weights = [weakref.ref(weight) for weight in run.model.parameters()]
    del run
    gc.collect()
    assert all(weight() is None for weight in weights)


def test_the_speed_counts_real_tokens_and_only_the_time_in_steps(monkeypatch, capsys):
    now = [0.0]

    def wait(seconds):
        return lambda **_: now.__setitem__(0, now[0] + seconds)

    monkeypatch.setattr(summary, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    waits = tiny.on("optimizer_step", wait(0.25)), tiny.on("save", wait(100))
    tiny.train(tiny.model(), FreezeTopN(2), *waits, data=ragged(12), collator=padding(), **SAVING)
    assert sum(len(row["input_ids"]) for row in ragged(12)) / (6 * 0.25) == 60
    assert "; 60 tokens a second" in printed(capsys)[-1]


def test_a_save_whose_check_failed_is_not_called_verified(monkeypatch, capsys):
    monkeypatch.setattr("hf_freeze.trainer.save_checks.verify_and_record", lambda *_: 1 / 0)
    tiny.train(tiny.model(), VerifyCheckpoints(), **SAVING).save_model()
    text = capsys.readouterr().err
    assert "no checkpoint verified" in text and "verified the model" not in text


@pytest.mark.smoke
def test_every_wrapper_is_listed_by_name_and_can_be_removed():
    def functions_on(owner):
        return {
            name for name, value in vars(owner).items() if callable(value) and name.startswith(("for", "_", "save"))
        }

    gc.collect()
    earlier, during, subject = set(active_patches()), [], tiny.with_lora(from_bf16())
    subject.gradient_checkpointing_enable()
    untouched = {module: functions_on(module) for module in subject.modules()}
    note = tiny.on("step_end", lambda **_: during.extend(patch.name for patch in active_patches()), 2)
    tiny.train(subject, streamed(2), note, bf16=True, **tiny.checkpointing("default"))
    assert {"Trainer.train: _train", "LlamaDecoderLayer.forward: Streamer.run_layer"} < set(during)
    assert "Trainer.training_step: TrainCall.training_step" in during

    entry_points.deactivate()
    for patch in active_patches():
        if patch not in earlier or patch.owner is PreTrainedModel:
            patch.remove()
    try:
        vars(subject).pop("forward"), vars(subject).pop("_original_forward")  # accelerate's autocast
        assert {module: functions_on(module) for module in subject.modules()} == untouched
        assert Trainer.train.__code__.co_name == "train" and not {"dtype", "device"} & vars(PreTrainedModel).keys()
    finally:
        entry_points.activate()
