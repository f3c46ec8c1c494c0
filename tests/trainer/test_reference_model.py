"""A preference trainer's reference model has no second copy of the frozen weights, and gives the same results."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import card, tiny
from helpers.alarms import told
from helpers.models import from_bf16
from helpers.streaming import passes, passes_in_each_step, streamed
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.trainer import reference

DEPTH = 8
SIZES = dict(num_hidden_layers=DEPTH, hidden_size=64, intermediate_size=256)


def load(folder="base"):
    return AutoModelForCausalLM.from_pretrained(folder)


def preference_trainer(method, *callbacks, policy=None, ref_model=None, **changes):
    import trl
    from datasets import Dataset

    rows = [{"prompt": f"say {index}", "chosen": " yes", "rejected": " no"} for index in range(12)]
    if method == "KTO":
        rows = [
            {"prompt": f"say {index}", "completion": f" {index % 3}", "label": index % 2 > 0} for index in range(12)
        ]
    settings = dict(bf16=False, optim="sgd", model_init_kwargs={"device_map": None, "dtype": "float32"})
    return getattr(trl, f"{method}Trainer")(
        policy or load(),
        ref_model=ref_model,
        args=tiny.arguments(kind=getattr(trl, f"{method}Config"), **{**settings, **changes}),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.byte_tokenizer(),
        callbacks=list(callbacks),
    )


def trained(*args, **kwargs):
    run = preference_trainer(*args, **kwargs)
    run.train()
    return run


def with_two_whole_models(*args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "_obstacle", lambda _: "this is the twin")
        return trained(*args, **kwargs)


def models_held(run):
    """The elements of both models' weights, each tensor once, against one model's."""
    weights = {weight.data_ptr(): weight.numel() for weight in (*run.model.parameters(), *run.ref_model.parameters())}
    return sum(weights.values()) / sum(weight.numel() for weight in run.model.parameters())


@pytest.mark.parametrize("method", ["DPO", "KTO"])
@pytest.mark.parametrize("way", ["resident", "narrowed", "streamed"])
def test_three_quarters_frozen_are_held_once(method, way, capsys):
    tiny.saved_model(**SIZES)
    from_bf16(**SIZES).save_pretrained("base")
    freezing = streamed(0.75) if way == "streamed" else FreezeTopN(0.75, lint=False)
    held = []
    run = preference_trainer(
        method, freezing, tiny.on("step_end", lambda **_: held.append(models_held(run))), bf16=way == "narrowed"
    )
    held.append(models_held(run))
    run.train()
    assert max(*held, models_held(run)) < 1.3 and "the reference model shares" in capsys.readouterr().err
    tiny.assert_same_run(run, with_two_whole_models(method, FreezeTopN(0.75, lint=False), bf16=way == "narrowed"))
    tiny.assert_same_weights(run.ref_model, load())


@pytest.mark.card
@pytest.mark.parametrize("n", [6, "auto"])
def test_the_reference_model_never_goes_to_the_card_whole(n):
    tiny.saved_model(**SIZES)
    whole = sum(weight.nbytes for weight in load().parameters())
    with card.measured() as usage:
        run = preference_trainer("DPO", streamed(n, gpu_memory="8GB", seq_len=16))
    assert usage.peak < 0.6 * whole
    run.train()
    tiny.assert_same_weights(run.ref_model, load())
    tiny.assert_same_run(run, with_two_whole_models("DPO", FreezeTopN(6 if n == 6 else 0, lint=False)))


def test_under_accumulation_the_reference_pass_has_one_copy_a_step():
    tiny.saved_model(**SIZES)
    of_reference, (counts, counting) = [], passes_in_each_step()
    noting = tiny.on("step_end", lambda **_: of_reference.append(passes(run.ref_model)))
    settings = dict(gradient_accumulation_steps=3)
    run = preference_trainer("DPO", streamed(0, train_every=4), counting, noting, **settings)
    run.train()
    tiny.assert_same_run(run, with_two_whole_models("DPO", FreezeTopN(0, train_every=4, lint=False), **settings), 1e-6)
    assert of_reference[0] == 2 and of_reference[-1] <= 4 and counts[-1] <= 1.5


def test_with_lora_both_passes_are_swept():
    tiny.saved_model()
    counts, counting = passes_in_each_step()
    run = trained("DPO", streamed(0), counting, policy=tiny.with_lora(load()), gradient_accumulation_steps=3)
    twin = trained("DPO", FreezeTopN(0, lint=False), policy=tiny.with_lora(load()), gradient_accumulation_steps=3)
    tiny.assert_same_run(run, twin, 1e-6)
    assert max(counts[1:]) <= 3


@pytest.mark.parametrize("streams", [False, True])
def test_a_weight_that_differs_or_is_tied_otherwise_stays_the_reference_models_own(streams):
    def other():
        subject = load()
        subject.model.layers[1].mlp.up_proj.weight.data[-1, -1] += 1
        return subject

    tiny.saved_model(tie_word_embeddings=True)
    options = dict(untie_head=True)
    run = trained("DPO", streamed(3, **options) if streams else FreezeTopN(3, **options), ref_model=other())
    tiny.assert_same_weights(run.ref_model, other())
    tiny.assert_same_run(run, with_two_whole_models("DPO", FreezeTopN(3, **options), ref_model=other()))
    assert models_held(run) < 1.6


@pytest.mark.parametrize("streams", [False, True])
def test_a_weight_that_is_thawed_trains_in_the_policy_alone(streams):
    def thaw(model, optimizer, **_):
        optimizer.param_groups[0]["params"].extend(model.model.layers[1].requires_grad_().parameters())

    tiny.saved_model()
    run = trained("DPO", streamed(3) if streams else FreezeTopN(3), tiny.on("step_end", thaw, 1))
    tiny.assert_same_weights(run.ref_model, load())
    tiny.assert_same_run(run, with_two_whole_models("DPO", FreezeTopN(3), tiny.on("step_end", thaw, 1)))


def test_a_reference_model_that_is_synchronized_shares_nothing(capsys):
    tiny.saved_model()
    run = trained("DPO", FreezeTopN(3), sync_ref_model=True, ref_model_sync_steps=1)
    assert models_held(run) == 2 and "sync_ref_model writes to them" in capsys.readouterr().err
    torch.testing.assert_close(
        run.model.model.layers[0].state_dict(), load().to(tiny.DEVICE).model.layers[0].state_dict()
    )


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_edit_of_a_shared_weight_is_not_silent_and_a_resume_is_no_edit(is_edited):
    tiny.saved_model()
    whole = trained("DPO", FreezeTopN(3), save_strategy="steps", save_steps=1)
    editing = tiny.on("step_end", lambda model, **_: model.model.layers[0].mlp.up_proj.weight.mul_(2), 2)
    run = preference_trainer("DPO", FreezeTopN(3), *[editing] * is_edited, folder="again")
    texts = told(lambda: run.train(resume_from_checkpoint="out/checkpoint-1"))
    assert ("error [reference-changed]" in str(texts)) == is_edited and run.state.global_step == 3 - is_edited
    if not is_edited:
        tiny.assert_same_weights(run.model, whole.model)


def test_a_weight_that_trains_with_no_call_of_the_reference_model_leaves_that_as_it_was():
    tiny.saved_model()
    run = trained("DPO", FreezeTopN(3))
    tiny.train(run.model.requires_grad_(), max_steps=1)
    tiny.assert_same_weights(run.ref_model, load())


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_merge_or_a_load_before_auto_has_chosen_is_not_silent(is_merged):
    tiny.saved_model()
    with pytest.raises(FreezeError, match="reference-changed"):
        if is_merged:
            run = trained("DPO", FreezeTopN(0), policy=tiny.with_lora(load()), ref_model=load())
            run.model.merge_and_unload()
            run.ref_model(torch.tensor([[5]], device=tiny.DEVICE))
        else:
            run = preference_trainer("DPO", FreezeTopN("auto", gpu_memory="8GB", seq_len=16))
            run.model.load_state_dict(tiny.model(seed=1).state_dict())
            run.train()


def test_under_auto_a_script_may_freeze_its_reference_model_and_resume():
    def run_with(resume, **changes):
        run = preference_trainer("DPO", FreezeTopN("auto", gpu_memory="8GB", seq_len=16), **changes)
        run.ref_model.requires_grad_(False)
        run.train(resume_from_checkpoint=resume)
        tiny.assert_same_weights(run.ref_model, load())
        return run

    tiny.saved_model()
    whole = run_with(None, save_strategy="steps", save_steps=1)
    tiny.assert_same_run(whole, with_two_whole_models("DPO", FreezeTopN(0)))
    tiny.assert_same_weights(run_with("out/checkpoint-1", folder="again").model, whole.model)


def test_a_reference_model_serves_one_policy_after_another():
    tiny.saved_model()
    ref_model = load()
    first = trained("DPO", streamed(3), ref_model=ref_model)
    places = [weight.device for weight in first.model.parameters()]
    second = trained("DPO", streamed(3), ref_model=ref_model)
    assert [weight.device for weight in first.model.parameters()] == places and models_held(second) < 1.5
    tiny.assert_same_run(second, first)
    tiny.assert_same_weights(ref_model, load())
