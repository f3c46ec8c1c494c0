"""A resume says where it goes on and what will really apply, and can be given a new learning rate."""

import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.alarms import alarms, codes_in, told
from hf_freeze import FreezeError, FreezeTopN, LintConfig, VerifyCheckpoints
from hf_freeze.checkpoints.files.saved_arguments import saved_arguments

SETTINGS = dict(max_steps=6, save_strategy="steps", save_steps=3)
CHECKPOINT = "out/checkpoint-3"


@pytest.fixture
def killed_halfway():
    tiny.train(tiny.model(), FreezeTopN(0), **SETTINGS)
    shutil.rmtree("out/checkpoint-6")


def resuming(*callbacks, resume=CHECKPOINT, subject=None, **changes):
    """A function that resumes the run with these changes. `rates` and `batches` on it record each step."""

    def go_on():
        run = tiny.trainer(subject or tiny.model(), *callbacks, noting, **{**SETTINGS, **changes})
        run.model.register_forward_pre_hook(
            lambda *call: go_on.batches.append(len(call[2]["labels"])), with_kwargs=True
        )
        run.train(resume_from_checkpoint=resume)

    go_on.rates, go_on.batches = [], []
    noting = tiny.on("pre_optimizer_step", lambda optimizer, **_: go_on.rates.append(optimizer.param_groups[0]["lr"]))
    return go_on


@pytest.mark.parametrize("callback", [LintConfig(), FreezeTopN(0), VerifyCheckpoints()])
def test_a_sound_resume_names_its_checkpoint_and_step_and_warns_of_nothing(killed_halfway, callback, capsys):
    capsys.readouterr()
    assert not told(resuming(callback, resume=True, logging_steps=2, resume_from_checkpoint=CHECKPOINT))
    assert f"resuming from {CHECKPOINT}, after step 3 of 6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("resume-ignored", dict(resume=None, resume_from_checkpoint=CHECKPOINT)),
        ("resume-ignored", dict(resume=None, resume_from_checkpoint="True")),
        ("resume-finished", dict(max_steps=3)),
        ("resume-rate", dict(learning_rate=1e-4)),
        ("resume-batch", dict(per_device_train_batch_size=4)),
        ("resume-batch", dict(gradient_accumulation_steps=2)),
        ("resume-schedule", dict(lr_scheduler_type="cosine")),
        ("resume-schedule", dict(max_steps=5)),
    ],
)
def test_a_change_is_told_and_can_be_ignored(killed_halfway, code, changes):
    assert alarms(resuming(LintConfig(), **changes)) == {code}
    assert alarms(resuming(FreezeTopN(0), **changes)) == {code}
    assert not told(resuming(LintConfig(ignore=[code]), **changes))


def test_the_values_that_are_named_are_those_that_apply(killed_halfway):
    run = resuming(LintConfig(), learning_rate=1e-4)
    assert "from a peak of 0.01" in told(run)[0] and run.rates[0] == pytest.approx(0.01 / 2)
    run = resuming(LintConfig(), lr_scheduler_type="cosine")
    assert f"after step 4, and gives a rate of {0.0025:.3g}" in told(run)[0] and run.rates[1] == pytest.approx(0.0025)
    run = resuming(LintConfig(), per_device_train_batch_size=4)
    (warning,) = told(run)
    assert f"in batches of {run.batches[0]}" in warning


def test_the_fixes_of_a_finished_run_and_of_a_new_batch_size(killed_halfway, capsys):
    longer = resuming(LintConfig(), max_steps=9)
    assert not told(longer) and len(longer.rates) == 6 and "note [resume-schedule]" in capsys.readouterr().err
    subject = AutoModelForCausalLM.from_pretrained(CHECKPOINT)
    anew = resuming(LintConfig(), resume=None, subject=subject, folder="new", per_device_train_batch_size=4)
    assert not told(anew) and anew.batches == [4] * 6


def test_a_resume_at_a_new_rate_follows_the_schedule_of_that_rate(killed_halfway):
    resumed = resuming(FreezeTopN(0), VerifyCheckpoints(resume_at_new_rate=True), learning_rate=1e-4)
    unbroken = resuming(resume=None, folder="other", learning_rate=1e-4)
    assert not told(resumed) and not told(unbroken)
    assert resumed.rates == pytest.approx(unbroken.rates[3:])
    assert not told(
        resuming(FreezeTopN(0), resume=True, learning_rate=1e-4, max_steps=7)
    )  # its checkpoint has that rate


def test_the_advice_after_a_divergence_cures_it():
    def run_at(rate, *callbacks, **changes):
        """A model that overflows in any step that follows an update at more than 0.05."""
        subject = tiny.model()
        run = resuming(FreezeTopN(0), *callbacks, subject=subject, learning_rate=rate, **long_warmup, **changes)
        subject.lm_head.register_forward_hook(lambda *call: call[2] * (torch.inf if max([0, *run.rates]) > 0.05 else 1))
        return told(run)

    long_warmup = dict(max_steps=12, warmup_steps=8, save_steps=3, lr_scheduler_type="cosine")
    assert codes_in(run_at(0.1, resume=None, folder="out")) >= {"non-finite"}
    assert codes_in(run_at(0.01)) >= {"resume-rate", "non-finite"}
    assert not run_at(0.01, VerifyCheckpoints(resume_at_new_rate=True))


def test_a_scheduler_that_cannot_take_a_new_rate_is_refused():
    settings = dict(lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="steps", eval_data=tiny.samples(2))
    tiny.train(tiny.model(), **SETTINGS, **settings)
    with pytest.raises(FreezeError, match="cannot set the rate of a ReduceLROnPlateau"):
        resuming(VerifyCheckpoints(resume_at_new_rate=True), **settings)()


class Harmful:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


def test_saved_arguments_are_read_without_running_them_and_damage_gives_none(killed_halfway):
    folder, path = Path(CHECKPOINT), Path(CHECKPOINT, "training_args.bin")
    assert saved_arguments(folder).items() >= {"lr_scheduler_type": "linear", "learning_rate": 1e-2}.items()
    whole = path.read_bytes()
    for length in range(0, len(whole), 499):
        path.write_bytes(whole[:length])
        assert saved_arguments(folder) == {}
    for content in (Harmful(), {"a": 1}, None):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(content, 2))
        assert saved_arguments(folder) == {} and not Path("ran").exists()
