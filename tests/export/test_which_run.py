"""Of a folder's runs and adapters, the one that was meant is exported, or else the readings are listed."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from helpers import tiny
from helpers.alarms import alarms
from helpers.exports import codes, export, load, logits, saved_base, tensors_in
from hf_freeze import FreezeError, FreezeTopN

peft = pytest.importorskip("peft")


@pytest.fixture(autouse=True)
def base():
    saved_base()


def run(recorded=True, steps=4, final=False, model=None, freezing=None, **changes):
    """Train into "out", with hf_freeze or with a stock Trainer, and return the logits."""
    callbacks = [freezing or FreezeTopN(2)] if recorded else []
    settings = dict(save_strategy="steps", save_steps=2, max_steps=steps) | changes
    with tiny.warned():
        trainer = tiny.train(model or load("base"), *callbacks, **settings)
    if final:
        trainer.save_model()
    return logits(trainer.model)


def exported(source="out"):
    shutil.rmtree("whole", ignore_errors=True)
    export(source, "whole")
    return logits(load("whole"))


def reverse_the_file_times():
    for age, path in enumerate(sorted(Path("out").rglob("*"), key=os.path.getmtime)):
        os.utime(path, (10**9 - age, 10**9 - age))


@pytest.mark.parametrize("first_is_recorded", [False, True])
@pytest.mark.parametrize("verifies", [False, True])
@pytest.mark.parametrize("saves", [dict(), dict(save_strategy="no", final=True)], ids=["checkpoint", "final"])
def test_the_later_run_is_taken_whatever_the_steps_the_file_times_and_the_clock(
    first_is_recorded, verifies, saves, monkeypatch
):
    run(first_is_recorded, steps=6, final=True)
    monkeypatch.setattr("hf_freeze.trainer.recording.time", type("Clock", (), {"time": lambda: 5.0}))
    expected = run(steps=2, learning_rate=3e-3, freezing=FreezeTopN(2, verify=verifies), **saves)
    reverse_the_file_times()
    torch.testing.assert_close(exported(), expected)


def test_a_resume_from_an_earlier_step_is_later_than_what_it_left_behind():
    run(steps=6)
    expected = run(steps=4, resume="out/checkpoint-2", data=tiny.samples(seed=1))
    torch.testing.assert_close(exported(), expected)


def test_an_earlier_run_does_not_stand_in_for_a_damaged_later_one():
    run(steps=6)
    run(steps=2, learning_rate=3e-3)
    os.truncate("out/checkpoint-2/model.safetensors", 5000)
    with pytest.raises(FreezeError, match="nothing sound"):
        export("out", "whole")


@pytest.mark.parametrize("first_is_recorded", [False, True])
@pytest.mark.parametrize("logs", ["steps", "no"])
def test_a_later_run_with_no_record_makes_two_readings_and_each_that_is_listed_exports(first_is_recorded, logs):
    earlier = run(first_is_recorded, steps=6, logging_strategy=logs)
    later = run(recorded=False, steps=2, learning_rate=3e-3, logging_strategy=logs, final=True)
    reverse_the_file_times()
    with pytest.raises(FreezeError, match="more than one run") as refusal:
        export("out", "whole")
    listed = [line.strip() for line in str(refusal.value).splitlines()[1:]]
    assert set(listed) == {"out/checkpoint-6", "out/checkpoint-2", "out/model.safetensors"}
    torch.testing.assert_close(exported("out/checkpoint-6"), earlier)
    torch.testing.assert_close(exported("out/model.safetensors"), later)


@pytest.mark.parametrize("logs", ["steps", "no"])
def test_one_run_with_no_record_has_one_reading(logs):
    expected = run(recorded=False, final=True, logging_strategy=logs)
    reverse_the_file_times()
    torch.testing.assert_close(exported(), expected)


def test_a_run_with_no_record_that_was_resumed_past_its_final_save_has_one_reading():
    run(recorded=False, final=True)
    expected = run(recorded=False, steps=6, resume=True)
    torch.testing.assert_close(exported(), expected)


def test_a_scripts_own_save_of_the_same_weights_is_no_other_run():
    model = load("base")
    expected = run(model=model)
    model.save_pretrained("out")
    torch.testing.assert_close(exported(), expected)


def test_a_final_save_that_rounded_its_masters_gives_way_to_their_checkpoint():
    saved_base(dtype=torch.bfloat16)
    run(freezing=FreezeTopN(2, trainable_dtype="float32"), final=True, bf16=True, learning_rate=1e-4)
    assert export("out", "exact", "--dtype", "float32")["checkpoint"] == "out/checkpoint-4"
    assert torch.equal(tensors_in("exact")["lm_head.weight"], tensors_in("out/checkpoint-4")["lm_head.weight"])


def with_two_adapters(active):
    model = tiny.with_lora(load("base"))
    model.add_adapter("second", peft.LoraConfig(target_modules=["k_proj"]))
    model.base_model.set_adapter(active)
    return model


@pytest.mark.parametrize("active", ["default", "second"])
def test_the_adapter_that_trained_is_taken(active):
    expected = run(model=with_two_adapters(active), freezing=FreezeTopN(0), final=True)
    torch.testing.assert_close(exported(), expected)
    assert codes(export("out", "again")) == set()


def test_adapters_are_listed_if_nothing_shows_which_trained_or_if_both_did():
    expected = run(recorded=False, model=with_two_adapters("second"))
    with pytest.raises(FreezeError, match="(?s)Nothing shows which.*4/adapter_model.*4/second/adapter_model"):
        export("out", "whole")
    torch.testing.assert_close(exported("out/checkpoint-4/second"), expected)
    run(model=with_two_adapters(["default", "second"]), freezing=FreezeTopN(0))
    with pytest.raises(FreezeError, match="2 adapters were in use together"):
        export("out", "both")


def test_an_adapter_beside_a_model_is_taken_only_if_the_record_says_so():
    run(save_strategy="no", final=True)
    expected = run(model=tiny.with_lora(load("base")), freezing=FreezeTopN(0), save_strategy="no", final=True)
    torch.testing.assert_close(exported(), expected)
    Path("out/hf_freeze.json").unlink()
    with pytest.raises(FreezeError, match="Nothing shows which"):
        export("out", "refused")
    torch.testing.assert_close(exported("out/adapter_model.safetensors"), expected)


def test_an_earlier_runs_tokenizer_is_not_taken():
    run(final=True)
    other = tiny.byte_tokenizer()
    other.chat_template = "another"
    other.save_pretrained("out")
    run(learning_rate=3e-3)
    exported()
    assert Path("whole/chat_template.jinja").read_text() == Path("base/chat_template.jinja").read_text()


def test_a_base_is_found_from_another_working_directory(monkeypatch):
    expected = run(model=tiny.with_lora(load("base")), freezing=FreezeTopN(0))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    torch.testing.assert_close(exported("../out"), expected)


def test_a_run_that_resumed_from_a_model_loaded_from_its_checkpoint_keeps_its_base():
    run(steps=2)
    run(model=load("out/checkpoint-2"), resume=True)
    assert export("out", "whole")["base"] == "base"


def test_a_run_in_another_runs_folder_says_so_before_its_first_step(capsys):
    def told(**changes):
        """Whether there was a note by the first step, and the warnings."""
        printed = []
        first_step = tiny.on("step_begin", lambda **_: printed.append(capsys.readouterr().err))
        settings = dict(save_strategy="steps", save_steps=2, max_steps=4) | changes
        warnings = alarms(lambda: tiny.train(load("base"), FreezeTopN(2), first_step, **settings))
        return "holds the saves of another run" in printed[0], warnings

    assert told() == told(resume=True, max_steps=6) == (False, set())
    assert told(max_steps=2) == (True, set())
    assert told(resume=True, max_steps=8) == (False, {"other-run"})  # it goes on from the earlier of the two


@pytest.mark.parametrize("value", [5, {"id": "a"}, "x"])
def test_a_malformed_run_in_a_record_is_a_record_that_cannot_be_used(value):
    expected = run(steps=2)
    path = Path("out/checkpoint-2/hf_freeze.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"run": value}))
    torch.testing.assert_close(exported(), expected)


RANKING = dict(eval_data=tiny.samples(), eval_strategy="steps", eval_steps=2, metric_for_best_model="loss")


def test_an_earlier_runs_best_is_not_taken_for_this_ones():
    first = tiny.train(
        load("base"), FreezeTopN(2), save_strategy="steps", save_steps=2, greater_is_better=True, **RANKING
    )
    first.save_model()
    first.save_state()
    expected = run(steps=6, final=True, learning_rate=3e-3)
    torch.testing.assert_close(exported(), expected)
    assert "| steps | 6 |" in Path("whole/README.md").read_text()


def test_a_second_train_call_outdates_the_best_of_the_first():
    trainer = tiny.train(load("base"), FreezeTopN(2), save_strategy="steps", save_steps=2, **RANKING)
    trainer.args.save_strategy = trainer.args.eval_strategy = "no"
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(exported(), logits(trainer.model))


def test_what_a_script_sets_for_its_final_save_goes_with_the_best_checkpoint():
    trainer = tiny.trainer(load("base"), FreezeTopN(2), save_strategy="steps", save_steps=2, **RANKING)
    trainer.processing_class = tiny.transformers.AutoTokenizer.from_pretrained("base")
    trainer.train()
    trainer.processing_class.chat_template, trainer.model.generation_config.eos_token_id = "last", [2, 7]
    trainer.save_model()
    assert export("out", "whole")["reason"] == "the run's best checkpoint"
    assert Path("whole/chat_template.jinja").read_text() == "last"
    assert load("whole").generation_config.eos_token_id == [2, 7]


def test_a_scripts_own_merge_into_the_runs_folder_is_taken():
    model = tiny.with_lora(load("base"))
    expected = run(model=model, freezing=FreezeTopN(0))
    model.merge_and_unload().save_pretrained("out")
    torch.testing.assert_close(exported(), expected)


@pytest.mark.parametrize("source", ["out", "out/checkpoint-2"])
def test_a_template_that_an_earlier_run_left_is_not_taken_and_its_tokenizer_is_told_of(source):
    def run_with(template, has_tokenizer=True):
        trainer = tiny.trainer(load("base"), FreezeTopN(2), save_strategy="steps", save_steps=2)
        if has_tokenizer:
            trainer.processing_class = tiny.byte_tokenizer()
            trainer.processing_class.chat_template = template
        with tiny.warned():
            trainer.train()
            trainer.save_model()

    run_with("earlier")
    run_with(None, has_tokenizer=False)
    assert "stale-file" in codes(export(source, "doubtful"))
    run_with(None)
    assert "stale-file" not in codes(export(source, "whole"))
    assert Path("whole/chat_template.jinja").read_text() == Path("base/chat_template.jinja").read_text()
