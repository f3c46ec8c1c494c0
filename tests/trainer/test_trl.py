"""TRL's trainers give the results of a hand-frozen run."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_freeze
from helpers import tiny
from helpers.models import from_bf16, narrow_share
from helpers.streaming import passes_in_each_step, streamed
from hf_freeze import FreezeTopN


def texts():
    from datasets import Dataset

    return Dataset.from_list([{"text": f"sample number {index}"} for index in range(8)])


def test_sft_trainer_with_the_flags_mixed_in():
    from dataclasses import dataclass

    from trl import SFTConfig, SFTTrainer

    @dataclass
    class Config(hf_freeze.FreezeArguments, SFTConfig):
        pass

    folder = tiny.saved_model()
    run = SFTTrainer(str(folder), tiny.arguments(kind=Config, freeze_top_layers=2, bf16=False), train_dataset=texts())
    run.train()
    plain = tiny.by_hand(AutoModelForCausalLM.from_pretrained(folder), *tiny.llama_prefix())
    arguments = tiny.arguments(kind=SFTConfig, bf16=False, gradient_checkpointing=False)
    reference = SFTTrainer(plain, arguments, train_dataset=texts())
    reference.train()
    tiny.assert_same_run(run, reference)


@pytest.mark.parametrize(("lora", "train_every"), [(False, 1), (True, 1), (True, 2)])
def test_dpo_trainer_leaves_the_reference_model_alone(lora, train_every):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    folder = tiny.saved_model(num_hidden_layers=5)
    frozen = [*tiny.llama_prefix(), *["layers.3"] * (train_every - 1)]
    pairs = Dataset.from_list([{"prompt": f"say {index}", "chosen": " yes", "rejected": " no"} for index in range(4)])

    def run_with(prepare, *callbacks):
        policy = AutoModelForCausalLM.from_pretrained(folder)
        arguments = tiny.arguments(
            kind=DPOConfig, bf16=False, max_steps=6, learning_rate=1e-3, gradient_checkpointing=bool(callbacks)
        )
        run = DPOTrainer(
            prepare(tiny.with_lora(policy) if lora else policy),
            args=arguments,
            train_dataset=pairs,
            callbacks=list(callbacks),
        )
        run.train()
        return run

    def by_hand(policy):
        # Again before each pass, since PEFT thaws the adapters after each of the reference model's.
        policy.register_forward_pre_hook(lambda *_: tiny.by_hand(policy, *frozen) and None)
        return tiny.by_hand(policy, *frozen)

    with tiny.warned() as warnings:
        run = run_with(lambda policy: policy, FreezeTopN(2, train_every=train_every, cache_dir="cache"))
    tiny.assert_same_run(run, run_with(by_hand), 1e-5)
    assert not warnings
    if not lora:
        tiny.assert_same_weights(run.ref_model, AutoModelForCausalLM.from_pretrained(folder))


def test_a_reference_model_that_trl_loads_has_the_dtype_that_the_policy_was_loaded_in():
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    folder = tiny.saved_model()
    from_bf16().save_pretrained(folder)
    pairs = Dataset.from_list([{"prompt": "say", "chosen": " yes", "rejected": " no"}] * 2)
    policy, arguments = AutoModelForCausalLM.from_pretrained(folder), tiny.arguments(kind=DPOConfig, bf16=True)
    run = DPOTrainer(policy, args=arguments, train_dataset=pairs, callbacks=[FreezeTopN(2)])
    assert narrow_share(policy) > 0.9 and run.ref_model.dtype == torch.float32


@pytest.mark.parametrize("way", [{"padding_free": True, "max_length": None}, {"packing": True, "max_length": 40}])
def test_sft_batches_without_padding_hit_the_cache(way, capsys):
    from trl import SFTConfig, SFTTrainer

    def run_with(**options):
        arguments = tiny.arguments(kind=SFTConfig, bf16=False, max_steps=12, learning_rate=1e-3, **way)
        run = SFTTrainer(
            str(tiny.saved_model()), arguments, train_dataset=texts(), callbacks=[FreezeTopN(2, **options)]
        )
        run.train()
        return run

    tiny.assert_same_run(run_with(cache_dir="cache"), run_with(), 1e-5)
    assert int(capsys.readouterr().err.partition("was skipped in ")[2].split()[0]) >= 5


@pytest.mark.parametrize("way", [{}, {"packing": True, "max_length": 40}, {"router_aux_loss_coef": 1.0}])
def test_sft_with_its_fused_loss_and_streamed_lora_copies_each_layer_twice_a_step(way):
    from trl import SFTConfig, SFTTrainer

    folder = tiny.saved_model(kind="mixtral" if "router_aux_loss_coef" in way else "llama")

    def run_with(*callbacks):
        settings = dict(bf16=False, optim="sgd", gradient_accumulation_steps=4, per_device_train_batch_size=1)
        arguments = tiny.arguments(kind=SFTConfig, **settings, **way, **tiny.checkpointing("non-reentrant"))
        subject = tiny.with_lora(tiny.with_one_kernel(AutoModelForCausalLM.from_pretrained(folder)))
        run = SFTTrainer(subject, arguments, train_dataset=texts(), callbacks=list(callbacks))
        run.train()
        return run

    counts, counting = passes_in_each_step()
    run, twin = run_with(streamed(0), counting), run_with()
    tiny.assert_same_run(run, twin, 1e-6)
    assert max(counts[1:]) <= 2 and tiny.losses(run, "aux_loss") == tiny.losses(twin, "aux_loss")
    assert bool(tiny.losses(run, "aux_loss")) == ("router_aux_loss_coef" in way)
