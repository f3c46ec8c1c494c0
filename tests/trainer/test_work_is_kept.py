"""No checkpoint is lost to a new start or to a kill, any adapter resumes, and a frozen layer stays as it was."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.alarms import alarms, told
from hf_freeze import FreezeTopN, LintConfig, VerifyCheckpoints, freeze

SAVING = dict(max_steps=4, save_strategy="steps", save_steps=2)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def unbroken():
    """A finished run, of which out/checkpoint-2 is left."""
    run = tiny.train(tiny.model(), FreezeTopN(2), **SAVING)
    shutil.rmtree("out/checkpoint-4")
    return run


@pytest.mark.parametrize("named", ["out/checkpoint-2", "True"])
def test_a_checkpoint_that_only_the_arguments_name_is_resumed(unbroken, named):
    steps = []
    note = tiny.on("step_end", lambda state, **_: steps.append(state.global_step))
    run = tiny.trainer(tiny.model(), FreezeTopN(2), note, resume_from_checkpoint=named, **SAVING)
    assert not told(run.train) and steps == [3, 4]
    tiny.assert_same_weights(run.model, unbroken.model)


@pytest.mark.parametrize(
    ("callback", "given"),
    [(LintConfig(), None), (VerifyCheckpoints(), None), (FreezeTopN(0), None), (FreezeTopN(2, lint=False), False)],
)
def test_a_run_that_would_begin_again_beside_it_is_stopped(unbroken, callback, given):
    before = contents("out/checkpoint-2")
    run = tiny.trainer(tiny.model(), callback, resume_from_checkpoint="out/checkpoint-2", save_total_limit=1, **SAVING)
    (error,) = told(lambda: run.train(given))
    assert "error [resume-ignored]" in error and contents("out/checkpoint-2") == before


def test_a_second_call_does_not_delete_it_either(unbroken):
    run = tiny.train(tiny.model(), FreezeTopN(2), resume_from_checkpoint="out/checkpoint-2", **SAVING)
    assert alarms(run.train) == {"resume-ignored"}


def test_a_second_stage_with_the_same_arguments_does_not_go_back_to_it(unbroken):
    settings = dict(folder="stages", resume_from_checkpoint="out/checkpoint-2", max_steps=4)
    first = tiny.train(tiny.model(), FreezeTopN(2), resume="out/checkpoint-2", **settings)
    expected = tiny.train(copy.deepcopy(first.model), max_steps=4)
    tiny.assert_same_run(tiny.train(first.model, FreezeTopN(2), **settings), expected)


@pytest.mark.parametrize(
    ("callback", "given", "codes"), [(FreezeTopN(2), False, set()), (LintConfig(), None, {"resume-ignored"})]
)
def test_in_another_folder_a_new_start_goes_on(unbroken, callback, given, codes):
    settings = dict(folder="elsewhere", resume_from_checkpoint="out/checkpoint-2", **SAVING)
    run = tiny.trainer(tiny.model(), callback, **settings)
    assert alarms(lambda: run.train(given)) == codes and len(tiny.losses(run)) == 4


def killed_before_writing():
    Path("out/checkpoint-2").rename("out/_replaced-checkpoint-2")


def killed_while_writing():
    shutil.copytree("out/checkpoint-2", "out/_replaced-checkpoint-2")
    Path("out/checkpoint-2/trainer_state.json").unlink()


def killed_before_a_bad_save_was_found():
    shutil.copytree("out/checkpoint-2", "out/_replaced-checkpoint-2")
    Path("out/checkpoint-2/model.safetensors").write_bytes(b"")


def left_by_an_older_kill():
    shutil.copytree("out/checkpoint-2", "out/_replaced-checkpoint-2")
    Path("out/_replaced-checkpoint-2/model.safetensors").write_bytes(b"")


@pytest.mark.parametrize(
    "kill", [killed_before_writing, killed_while_writing, killed_before_a_bad_save_was_found, left_by_an_older_kill]
)
@pytest.mark.parametrize("resume", [True, "out/checkpoint-2"])
def test_after_a_kill_the_sound_checkpoint_is_the_one_that_resumes(unbroken, kill, resume):
    before = contents("out/checkpoint-2")
    kill()
    run = tiny.trainer(tiny.model(), FreezeTopN(2), **SAVING)
    assert not told(lambda: run.train(resume)) and contents("out/checkpoint-2") == before
    tiny.assert_same_weights(run.model, unbroken.model)


def with_bare_adapter(name="default"):
    from peft import LoraConfig

    subject = AutoModelForCausalLM.from_pretrained(tiny.saved_model())
    torch.manual_seed(0)
    subject.add_adapter(LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), name)
    return subject


@pytest.mark.parametrize("name", ["default", "mine"])
def test_an_adapter_that_transformers_added_resumes(name):
    whole = tiny.train(with_bare_adapter(name), FreezeTopN(2), **SAVING)
    resumed = tiny.train(with_bare_adapter(name), FreezeTopN(2), resume="out/checkpoint-2", **SAVING)
    tiny.assert_same_weights(resumed.model, whole.model)


def test_and_its_best_checkpoint_is_loaded_at_the_end():
    at_saves = []
    note = tiny.on("save", lambda model, **_: at_saves.append(tiny.weights(model)))
    best = dict(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, metric_for_best_model="score")
    run = tiny.trainer(with_bare_adapter(), FreezeTopN(2), note, eval_data=tiny.samples(2), **best, **SAVING)
    run.compute_metrics = lambda _: {"score": -run.state.global_step}
    run.train()
    tiny.assert_same_weights(run.model, at_saves[0])


def with_norms():
    subject = tiny.model()
    torch.manual_seed(0)
    for index, layer in enumerate(subject.model.layers):
        layer.mlp.act_fn = torch.nn.BatchNorm1d(10, affine=index % 2 == 0)
    torch.nn.utils.parametrizations.spectral_norm(subject.model.layers[0].mlp.up_proj)
    return subject.to(tiny.DEVICE)


def by_trainer(subject, **options):
    tiny.train(subject, FreezeTopN(2, verify=False, **options))


def by_own_loop(subject, **options):
    frozen = freeze(subject, 2, **options)
    subject.train()(tiny.samples()[0]["input_ids"][None].to(tiny.DEVICE))
    frozen.remove_hooks()


@pytest.mark.parametrize("train", [by_trainer, by_own_loop])
@pytest.mark.parametrize(
    ("options", "held"), [({}, [0, 1]), (dict(keep="layers.1"), [0]), (dict(also="layers.3"), [0, 1, 3])]
)
def test_a_frozen_layers_statistics_stay_and_the_others_move(train, options, held):
    subject = with_norms()
    before = copy.deepcopy(subject.model.layers)
    train(subject, **options)
    pairs = [
        zip(old.buffers(), new.buffers(), strict=True) for old, new in zip(before, subject.model.layers, strict=True)
    ]
    assert [index for index, buffers in enumerate(pairs) if all(torch.equal(*pair) for pair in buffers)] == held
    assert all(module.training for module in subject.modules())


def test_freezing_nothing_leaves_the_norms_to_trainer():
    tiny.assert_same_run(
        tiny.train(with_norms(), FreezeTopN(0, verify=False)),
        tiny.train(
            with_norms(),
        ),
    )
