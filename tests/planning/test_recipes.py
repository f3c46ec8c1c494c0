"""Each recipe is planned again from its own flags."""

import pytest

from helpers import tiny
from helpers.models import reported
from hf_freeze import plan_memory

BF16 = "--bf16 --per_device_train_batch_size 2"


def recipes_of(name, flags=BF16, **machine):
    machine = {"seq_len": 2048, "gpus": 1, **machine}
    recipes = plan_memory(reported(name), args=flags, **machine).recipes
    assert 1 <= len(recipes) <= 6
    for recipe in recipes:
        pasted = plan_memory(name, args=f"{flags} {recipe.flags}", **machine)
        assert pasted.fits and not tiny.codes(pasted.findings) & {"narrow-fit", "disk-space", "not-understood"}
        assert not [finding for finding in pasted.findings if finding.severity == "error"]
        assert (pasted.peak_tensor_bytes + pasted.overhead_bytes, pasted.host_bytes, pasted.trainable_parameters) == (
            recipe.gpu_bytes,
            recipe.host_bytes,
            recipe.trainable_parameters,
        )
        assert pasted.step_seconds == recipe.step_seconds and f"--learning_rate {recipe.learning_rate}" in recipe.flags
    return recipes


@pytest.mark.slow
def test_7b_on_24_gb_gets_full_tuning_by_streaming_and_plain_lora():
    recipes = recipes_of("qwen2.5-7b", gpu_memory="24GB", host_memory="64GB")
    full, lora, *_ = recipes
    assert full.name == "full tuning" and "--freeze_stream_weights" in full.flags and "float32" not in full.flags
    assert lora.name == "LoRA with nothing frozen" and "stream" not in lora.flags
    assert {recipe.name: recipe.learning_rate for recipe in recipes if "LoRA" in recipe.name} == {
        "LoRA with nothing frozen": 3e-4,
        "QLoRA with nothing frozen": 3e-4,
    }
    for recipe in recipes:
        alone = plan_memory("qwen2.5-7b", args=recipe.flags, seq_len=2048, gpus=1, gpu_memory="24GB")
        assert alone.peak_tensor_bytes + alone.overhead_bytes == recipe.gpu_bytes


@pytest.mark.slow
@pytest.mark.skipif(not tiny.V5, reason="the search is the same on both, and these are long")
@pytest.mark.parametrize(("name", "card"), [("qwen2.5-32b", "24GB"), ("llama-3-70b", "24GB")])
def test_a_model_far_larger_than_the_card_gets_a_recipe_that_a_small_host_can_hold(name, card):
    recipes = recipes_of(name, gpu_memory=card, host_memory="64GB")
    assert any("--freeze_stream_weights" in recipe.flags for recipe in recipes)
    assert all(recipe.host_bytes <= 64 * 2**30 for recipe in recipes)


@pytest.mark.slow
def test_a_recipe_that_waits_for_the_disk_is_shown_with_the_qlora_that_is_several_times_faster():
    flags = "--bf16 --per_device_train_batch_size 1"
    best, *others = recipes_of("llama-3-70b", flags, gpu_memory="H100", host_memory="32GB")
    qlora = next(recipe for recipe in others if recipe.name.startswith("QLoRA"))
    assert best.name == "LoRA with nothing frozen" and best.caveats[0].startswith("waits for the disk")
    assert qlora.tokens_per_second > 3 * best.tokens_per_second and "stream" not in qlora.flags


def test_streaming_gets_a_larger_batch_only_if_the_user_chose_none_and_then_says_so():
    def best(**changes):
        tiny.config(hidden_size=2048, intermediate_size=16384, num_hidden_layers=10).save_pretrained("m")
        return plan_memory("m", seq_len=64, gpus=1, gpu_memory="1.5GiB", lora_rank=4, **changes).recipes[0]

    chosen, unchosen = best(per_device_train_batch_size=8), best()
    assert "--gradient_accumulation_steps 8 " in chosen.flags and "samples a step" not in str(chosen.caveats)
    assert "--gradient_accumulation_steps 16 " in unchosen.flags and "16 samples a step, not 8" in unchosen.caveats
    assert "--lora_r 4 " in chosen.flags and unchosen.tokens_per_second > chosen.tokens_per_second


@pytest.mark.slow
def test_a_small_disk_leaves_only_what_it_can_hold():
    recipes = recipes_of("qwen2.5-7b", gpu_memory="24GB", disk="20GB")
    assert not any(recipe.whole_layers for recipe in recipes)


@pytest.mark.slow
def test_where_everything_can_train_that_comes_first():
    recipes = recipes_of("llama-7b", gpus=8, gpu_memory="80GB")
    assert recipes[0].name == "full tuning" and "--deepspeed" in recipes[0].flags


@pytest.mark.slow
def test_an_offload_that_the_host_cannot_hold_does_not_fit():
    flags = "--bf16 --dtype bfloat16 --gradient_checkpointing --per_device_train_batch_size 1"
    plan = plan_memory(reported("qwen2.5-32b"), args=flags, seq_len=1024, gpus=1, gpu_memory="24GB", host_memory="64GB")
    offload = plan.alternatives[-1]
    assert offload.host_bytes > 400 * 2**30 and not offload.fits


def test_a_run_that_trains_everything_with_room_to_spare_needs_no_recipe():
    tiny.config().save_pretrained("m")
    plan = plan_memory("m", seq_len=16, gpu_memory="24GB")
    assert plan.fits and not plan.recipes and not plan.findings
