"""A run resumes from a sound checkpoint, with all of its weights."""

import os
import resource
import shutil
import signal

import pytest
import torch
from transformers import Trainer

from helpers import tiny, two_ranks
from helpers.damage import rewrite
from helpers.folders import KEEPING_ONE, folders
from helpers.models import llava, with_images
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint


def test_a_format_of_the_users_own_and_a_narrower_dtype_both_resume():
    class Own(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            torch.save(self.model.state_dict(), f"{output_dir}/own.pt")

        def _load_from_checkpoint(self, folder, model=None):
            self.model.load_state_dict(torch.load(f"{folder}/own.pt"))

    for kind, dtype in ((Own, torch.float32), (Trainer, torch.bfloat16)):
        tiny.train(tiny.model(), FreezeTopN(2), kind=kind, folder=kind.__name__, **{**KEEPING_ONE, "max_steps": 2})
        run = tiny.train(
            tiny.model().to(dtype), FreezeTopN(2), kind=kind, folder=kind.__name__, resume=True, **KEEPING_ONE
        )
        assert [entry["step"] for entry in run.state.log_history if "loss" in entry] == [1, 2, 3, 4, 5, 6]


@pytest.mark.smoke
def test_resume_takes_the_newest_sound_checkpoint():
    settings = {**KEEPING_ONE, "save_total_limit": None}
    unbroken = tiny.train(tiny.model(), FreezeTopN(2), **settings)
    os.truncate("out/checkpoint-6/optimizer.pt", 100)
    rewrite(lambda tensors: tensors["lm_head.weight"][0].__setitem__(0, 0.5), "out/checkpoint-4/model.safetensors")
    with pytest.raises(FreezeError, match="Cannot resume from out/checkpoint-6"):
        tiny.train(tiny.model(), FreezeTopN(2), resume="out/checkpoint-6", **settings)
    with tiny.warned() as warnings:
        resumed = tiny.train(tiny.model(seed=9), FreezeTopN(2), resume=True, **settings)
    assert ["Skipped checkpoint-6" in warnings[0], "Skipped checkpoint-4" in warnings[1]] == [True, True]
    tiny.assert_same_weights(resumed.model, unbroken.model)


def test_true_as_a_command_line_gives_it_resumes_too():
    expected = tiny.train(tiny.model(), FreezeTopN(2), **KEEPING_ONE)
    started = []
    note = tiny.on("train_begin", lambda state, **_: started.append(state.global_step))
    tiny.train(tiny.model(), FreezeTopN(2), note, resume="True", **{**KEEPING_ONE, "max_steps": 7})
    assert started == [expected.state.global_step]


def test_with_no_sound_checkpoint_nothing_is_moved():
    tiny.train(tiny.model(), FreezeTopN(2), **KEEPING_ONE)
    os.truncate("out/checkpoint-6/model.safetensors", 100)
    with pytest.raises(FreezeError, match="No checkpoint in out is sound"):
        tiny.train(tiny.model(), FreezeTopN(2), resume=True, **KEEPING_ONE)
    assert folders() == ["checkpoint-6"]


@pytest.mark.parametrize("other", [dict(n=3), dict(n=1, also="layers.3"), dict(n=3, verify=False)])
def test_resuming_with_another_frozen_set_is_refused(other):
    tiny.train(tiny.model(), FreezeTopN(2), **KEEPING_ONE)
    with pytest.raises(FreezeError, match="another frozen set.*freeze_top_layers was 2"):
        tiny.train(tiny.model(), FreezeTopN(**other), resume=True, **KEEPING_ONE)


def test_so_is_freezing_a_run_that_began_without():
    tiny.train(tiny.model(), **KEEPING_ONE)
    with pytest.raises(FreezeError, match="another frozen set"):
        tiny.train(tiny.model(), FreezeTopN(2), resume=True, **KEEPING_ONE)


@pytest.mark.parametrize(
    ("build", "data"),
    [(lambda: tiny.model("mixtral"), None), (llava, with_images()), (lambda: tiny.with_lora(tiny.model()), None)],
)
def test_weights_that_are_saved_under_other_names_are_restored(build, data):
    settings = {**KEEPING_ONE, "save_total_limit": None, "data": data}
    unbroken = tiny.train(build(), FreezeTopN(2), **settings)
    resumed = tiny.train(build(), FreezeTopN(2), resume="out/checkpoint-2", folder="again", **settings)
    tiny.assert_same_weights(resumed.model, unbroken.model)


def test_a_resume_that_restored_nothing_is_noticed():
    tiny.train(tiny.model(), FreezeTopN(2), **{**KEEPING_ONE, "max_steps": 2})
    forgetful = type("Forgetful", (Trainer,), {"_load_from_checkpoint": lambda *_: None})
    with pytest.raises(FreezeError, match="were not restored"):
        tiny.train(tiny.model(), FreezeTopN(2), resume=True, kind=forgetful, **KEEPING_ONE)


def dying(directory, point, slim):
    """Dies in the save at step 4: after the named part of it, or on a file that may not grow."""
    os.chdir(directory)

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def arm(**_):
        if point in ("cap", "mid-write"):
            # With the signal's default action the write itself is fatal, and leaves a part of the file.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN if point == "cap" else signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        elif point == "rotation":
            shutil.rmtree = lambda path, **_: die(os.unlink(f"{path}/optimizer.pt"))
        else:
            original = getattr(run, point)
            setattr(run, point, lambda *args, **kwargs: die(original(*args, **kwargs)))

    run = tiny.trainer(
        tiny.model(), FreezeTopN(2, slim_checkpoints=slim), tiny.on("step_end", arm, step=4), **KEEPING_ONE
    )
    run.train()


@pytest.mark.cpu
@pytest.mark.parametrize("slim", [False, True])
@pytest.mark.parametrize(
    "point", ["mid-write", "save_model", "_save_optimizer_and_scheduler", "_save_rng_state", "rotation", "cap"]
)
def test_a_run_that_dies_in_a_save_resumes_to_the_unbroken_weights(point, slim):
    process = two_ranks.fork(dying, os.getcwd(), point, slim)
    process.join(120)
    assert process.exitcode == {"cap": 1, "mid-write": -signal.SIGXFSZ}.get(point, -signal.SIGKILL)
    resumed = tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=slim), resume=True, **KEEPING_ONE)
    tiny.assert_same_weights(
        resumed.model, tiny.train(tiny.model(), FreezeTopN(2), folder="unbroken", **KEEPING_ONE).model
    )
    assert verify_checkpoint("out").checkpoints == {"out/checkpoint-6": "ok"}
