"""Quantized weights, fused losses, partial checkpointing and the ways to shard, beside real models where one can be."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from helpers import tiny, two_ranks
from helpers.models import llava
from hf_freeze import FreezeTopN, FreezeTrainingArguments, plan_memory

WIDE = dict(hidden_size=256, intermediate_size=512, use_cache=False)


def plan(folder="m", **changes):
    return plan_memory(folder, **{"seq_len": 128, "gpus": 1, "gpu_memory": "80GB", **changes})


def total(planned):
    return planned.peak_tensor_bytes + planned.overhead_bytes


def loaded(**quantization):
    import bitsandbytes  # noqa: F401 - so that the test skips without it

    config = BitsAndBytesConfig(**quantization)
    folder = tiny.saved_model(**WIDE)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map=tiny.DEVICE
    )


@pytest.mark.parametrize(
    "flags", [{"load_in_4bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}]
)
def test_packed_weights_take_what_bitsandbytes_holds_by_flag_or_by_the_models_own_config(flags):
    subject = loaded(**flags)
    held = sum(tensor.nbytes for name, tensor in subject.state_dict().items() if "quant_map" not in name)
    subject.config.save_pretrained("quantized")
    for planned in (plan("base", lora_rank=4, dtype="fp32", **flags), plan("quantized", lora_rank=4, dtype="fp32")):
        assert planned.parts["frozen_weights"] == pytest.approx(held, rel=0.02) and not planned.not_modelled


def test_a_quantization_config_inside_the_text_config_counts():
    config = llava().config
    config.save_pretrained("plain")
    config.text_config.quantization_config = {"quant_method": "awq", "bits": 4, "group_size": 128}
    config.save_pretrained("nested")
    plain, nested = (
        plan(name, lora_rank=4, lora_targets="q_proj").parts["frozen_weights"] for name in ("plain", "nested")
    )
    assert nested < 0.6 * plain


def test_qlora_is_not_warned_and_auto_freezes_nothing_on_a_card_that_holds_only_the_packed_weights(capsys):
    shape = dict(seq_len=10, use_cpu=not tiny.GPU, per_device_train_batch_size=2, dtype="fp32", lora_rank=4)
    subject = tiny.with_lora(loaded(load_in_4bit=True))
    limit = int(1.2 * total(plan("base", load_in_4bit=True, **shape)))
    assert tiny.GPU or limit < total(plan("base", **shape)) / 2
    with tiny.warned() as warnings:
        tiny.train(subject, FreezeTopN("auto", gpu_memory=limit), max_steps=1)
    assert not warnings and "auto: 0 frozen layers" in capsys.readouterr().err


@pytest.mark.slow
def test_trls_chunked_loss_is_found_in_a_run(capsys):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    folder, data = tiny.saved_model(vocab_size=150_000, use_cache=False), tiny.samples(2, length=64)
    settings = dict(bf16=False, gradient_checkpointing=False, per_device_train_batch_size=2, use_cpu=not tiny.GPU)
    chunked, whole = (plan(folder, seq_len=64, padded=False, chunked_loss=on, **settings) for on in (True, False))
    assert chunked.parts["logits"] < whole.parts["logits"] / 4
    callback = FreezeTopN(0, gpu_memory=int(1.12 * total(chunked)))
    with tiny.warned() as warnings:
        arguments = tiny.arguments(kind=SFTConfig, max_steps=1, **settings)
        ids = Dataset.from_list([{"input_ids": sample["input_ids"].tolist()} for sample in data])
        SFTTrainer(str(folder), arguments, train_dataset=ids, callbacks=[callback]).train()
    assert not warnings and "not predicted" not in capsys.readouterr().err
    with tiny.warned() as warnings:
        tiny.train(AutoModelForCausalLM.from_pretrained(folder), callback, data=data, max_steps=1, **settings)
    assert tiny.GPU or "[does-not-fit]" in warnings[0]


def test_partial_checkpointing_lies_between_none_and_all():
    tiny.config(num_hidden_layers=16, **WIDE).save_pretrained("m")
    every_other = dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"every_n_layers": 2})
    none, half, everything = (
        plan(**changes).parts["activations"] for changes in ({}, every_other, {"gradient_checkpointing": True})
    )
    assert half == pytest.approx((none + everything) / 2, rel=0.1) and everything < none / 3


def test_hybrid_sharding_and_hpz_keep_a_copy_on_each_machine():
    tiny.config(**WIDE).save_pretrained("m")
    one_machine = plan(gpus=4, fsdp="full_shard auto_wrap")
    hybrid = plan(args="--nnodes 4 --nproc_per_node 4", gpus=None, fsdp="hybrid_shard auto_wrap")
    assert hybrid.parts == one_machine.parts != plan(gpus=16, fsdp="full_shard auto_wrap").parts
    config = two_ranks.zero_config(3)
    plain = plan(gpus=16, config=config)
    config["zero_optimization"]["zero_hpz_partition_size"] = 4
    more = plan(gpus=16, config=config).peak_tensor_bytes - plain.peak_tensor_bytes
    assert more == pytest.approx(plain.total_parameters * 4 / 4, rel=0.01)


def test_a_partial_offload_splits_the_optimizer_by_its_ratio():
    tiny.config(**WIDE).save_pretrained("m")
    config = two_ranks.zero_config(3)
    whole = plan(config=config).parts["optimizer_state"]
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "ratio": 0.25}
    partly = plan(config=config)
    assert partly.parts["optimizer_state"] == pytest.approx(0.75 * whole) and partly.host_bytes > 0.25 * whole


@pytest.mark.parametrize(
    "flags",
    [
        "--plugins cce.Plugin",
        "--optim galore_adamw",
        "--teacher_model_path t",
        "--torch_compile",
        "--lora_r 4 --quantization_bit 3",
    ],
)
def test_what_is_not_modelled_is_named_and_never_gives_does_not_fit(flags):
    tiny.config().save_pretrained("m")
    planned = plan(args=flags, gpu_memory="1MB")
    assert planned.not_modelled and tiny.codes(planned.findings) == {"not-modelled"}


@pytest.mark.parametrize(("share", "codes"), [(0.89, set()), (0.91, {"narrow-fit"}), (1.01, {"does-not-fit"})])
def test_a_fit_within_a_tenth_of_the_card_is_narrow(share, codes):
    tiny.config().save_pretrained("m")
    planned = plan(gpu_memory=int(total(plan()) / share))
    assert tiny.codes(planned.findings) == codes and planned.fits == (share < 1)


def test_a_size_as_sold_is_the_smallest_such_card_and_the_plan_says_so():
    tiny.config().save_pretrained("m")
    plans = {card: plan(gpu_memory=card) for card in ("24GB", "L4", "4090", "24GiB")}
    assert [round(each.gpu_memory_bytes / 2**30, 1) for each in plans.values()] == [22.0, 22.0, 23.8, 24.0]
    assert "an L4 or A10G" in str(plans["24GB"].assumptions)


def test_of_two_lengths_the_larger_is_planned():
    tiny.config().save_pretrained("m")
    both = plan(args="--cutoff_len 256 --max_length 32")
    assert both.parts == plan(seq_len=256).parts and tiny.codes(both.findings) == {"two-lengths"}


def test_our_flags_are_read_from_any_args_and_a_keyword_wins():
    tiny.config().save_pretrained("m")
    as_object = tiny.arguments(kind=FreezeTrainingArguments, freeze_top_layers=3)
    for args in (as_object, {"freeze_top_layers": 3}, ["--freeze_top_layers", "3"]):
        assert (plan(args=args).n, plan(args=args, n=0).n, plan(args=args).findings) == (3, 0, [])
