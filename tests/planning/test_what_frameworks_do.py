"""What a framework does before we see the model, its defaults, and preference training."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from transformers import AutoModelForImageTextToText

from helpers import card, jobs, tiny
from helpers.models import from_bf16, llava, reported
from helpers.two_ranks import zero_config
from hf_freeze import FreezeTopN, plan_memory
from hf_freeze.planning.recipes.recipe_search import RecipeSearch

TRL = dict(model_name_or_path="m", dataset_name="d", max_length=64, per_device_train_batch_size=1)
LLAMA_FACTORY = dict(model_name_or_path="m", stage="sft", template="qwen", bf16=True, per_device_train_batch_size=1)
AXOLOTL = dict(base_model="m")
SWIFT = dict(model="m", dataset="d", max_length=64, split_dataset_ratio=0.01)
ALL_LINEAR = dict(lora_rank=8, lora_targets="all-linear")


@pytest.fixture(autouse=True)
def without_recipes():
    tiny.config(dtype="bfloat16").save_pretrained("m")
    with mock.patch.object(RecipeSearch, "best", return_value=[]):
        yield


def plan_job(keys, flags="--gpus 1", **more):
    Path("job.yaml").write_text(yaml.safe_dump({**keys, **more}))
    return jobs.plan("job.yaml", "--gpu_memory", "24GB", *flags.split())


@pytest.mark.parametrize(
    ("keys", "framework", "the_same"),
    [
        (
            dict(model_name_or_path="m", dataset_name="d", use_peft=True),
            "trl",
            dict(seq_len=1024, lora_rank=16, dtype="fp32", chunked_loss=True, per_device_train_batch_size=8),
        ),
        (
            dict(model_name_or_path="m", dataset="d", template="t", bf16=True),
            "llamafactory",
            dict(seq_len=2048, **ALL_LINEAR, per_device_train_batch_size=8),
        ),
        (
            {**LLAMA_FACTORY, "finetuning_type": "full", "gradient_checkpointing": False},
            "llamafactory",
            dict(seq_len=2048, dtype="fp32"),
        ),
        (
            {**AXOLOTL, "adapter": "lora", "lora_r": 8, "lora_target_linear": True},
            "axolotl",
            dict(seq_len=512, **ALL_LINEAR, gradient_checkpointing=False),
        ),
        (
            {**AXOLOTL, "flash_attention": True, "gradient_checkpointing": "offload_disk", "batch_size": 4},
            "axolotl",
            dict(seq_len=512, gradient_accumulation_steps=4),
        ),
        (SWIFT, "swift", dict(seq_len=64, **ALL_LINEAR, gradient_accumulation_steps=16)),
        (
            {**SWIFT, "tuner_type": "full", "per_device_train_batch_size": 4},
            "swift",
            dict(seq_len=64, per_device_train_batch_size=4, gradient_accumulation_steps=4),
        ),
    ],
)
def test_a_job_gets_its_frameworks_defaults(keys, framework, the_same):
    usual = dict(dtype="bf16", bf16=True, gradient_checkpointing=True, per_device_train_batch_size=1)
    expected = plan_memory("m", gpus=1, gpu_memory="24GB", **{**usual, **the_same})
    plan = plan_job(keys)
    assert (plan["framework"], plan["parts"], plan["step_seconds"]) == (
        framework,
        expected.parts,
        expected.step_seconds,
    )


def test_a_script_with_a_model_and_a_dataset_is_not_taken_for_ms_swift():
    plan = jobs.plan(*"--model m --dataset d --max_length 8 --gpu_memory 24GB".split())
    assert plan["framework"] == "trainer" and plan["trainable_parameters"] == plan["total_parameters"]


@pytest.mark.parametrize(
    ("keys", "in_bf16"),
    [
        (TRL, {"dtype": "bfloat16"}),
        ({**LLAMA_FACTORY, "finetuning_type": "full", "cutoff_len": 64}, {"pure_bf16": True}),
    ],
)
def test_a_model_that_is_put_on_the_card_in_fp32_does_not_fit_however_much_is_frozen(keys, in_bf16):
    keys = {**keys, "model_name_or_path": reported("qwen2.5-7b", dtype="bfloat16")}
    keys |= {"freeze_top_layers": -1, "freeze_also": "lm_head"}
    plan = plan_job(keys)
    assert not plan["fits"] and plan["smallest_n"] is None and plan["loading_bytes"] >= 4 * plan["total_parameters"]
    assert "loading the model in fp32" in plan["findings"][0]["message"]
    assert plan_job(keys, **in_bf16)["fits"] and plan_job(keys, freeze_stream_weights=True)["fits"]


def test_a_framework_that_loads_on_the_host_needs_room_there_for_each_rank():
    tiny.config(dtype="bfloat16", hidden_size=256).save_pretrained("m")
    plan = plan_job(TRL, "--gpus 4")
    assert not plan["loading_bytes"] and plan["host_bytes"] == pytest.approx(16 * plan["total_parameters"], rel=0.15)
    assert plan_job(TRL, "--gpus 4", dtype="bfloat16")["host_bytes"] == 0


def test_axolotl_leaves_the_embeddings_in_fp32_unless_it_has_a_reason_to_cast_them_back():
    plain, with_flash = (
        plan_job(AXOLOTL, **more)["parts"]["trainable_weights"] for more in ({}, {"flash_attention": True})
    )
    assert plain - with_flash == 2 * (2 * tiny.VOCAB * 32 + 9 * 32)


@pytest.mark.card
@pytest.mark.parametrize(("task", "n"), [("SFT", 7), ("DPO", 0), ("DPO", 6), ("KTO", 0)])
def test_trls_peak_on_the_card_is_predicted_with_its_loading_and_its_reference_model(task, n):
    import trl
    from datasets import Dataset

    from_bf16(num_hidden_layers=8, hidden_size=256, intermediate_size=1024, use_cache=False).bfloat16().save_pretrained(
        "m"
    )
    tiny.byte_tokenizer().save_pretrained("m")
    answers = {"SFT": {"completion": "y" * 31}, "DPO": {"chosen": "y" * 31, "rejected": "n" * 30}}
    rows = [{"prompt": "p" * 32, **answers.get(task, {"completion": "y" * 31, "label": bool(i % 2)})} for i in range(8)]
    loss = {"SFT": "nll", "DPO": "sigmoid", "KTO": "kto"}[task]
    plan = plan_job(TRL, loss_type=loss, freeze_top_layers=n, per_device_train_batch_size=2, optim="sgd")
    with card.measured() as usage:
        arguments = tiny.arguments(kind=getattr(trl, f"{task}Config"), max_steps=2, optim="sgd", weight_decay=0)
        getattr(trl, f"{task}Trainer")(
            "m", args=arguments, train_dataset=Dataset.from_list(rows), callbacks=[FreezeTopN(n)]
        ).train()
    assert not plan["not_modelled"] and (plan["loading_bytes"] == plan["peak_tensor_bytes"]) == (n > 0)
    assert plan["peak_tensor_bytes"] == pytest.approx(usage.peak, rel=0.1)


@pytest.mark.parametrize(
    ("keys", "task", "has_reference"),
    [
        ({**TRL, "beta": 0.1}, "dpo", True),
        ({**TRL, "loss_type": ["sigmoid", "sft"]}, "dpo", True),
        ({**TRL, "beta": 0.1, "use_peft": True}, "dpo", False),
        ({**TRL, "precompute_ref_log_probs": True}, "dpo", False),
        ({**TRL, "beta": 0.1, "desirable_weight": 1}, "kto", True),
        ({**LLAMA_FACTORY, "stage": "dpo", "finetuning_type": "full"}, "dpo", True),
        ({**LLAMA_FACTORY, "stage": "dpo", "finetuning_type": "full", "pref_loss": "orpo"}, "orpo", False),
        ({**AXOLOTL, "rl": "dpo"}, "dpo", True),
        ({**SWIFT, "rlhf_type": "simpo", "tuner_type": "full"}, "simpo", False),
    ],
)
def test_preference_training_is_read_in_each_framework(keys, task, has_reference):
    plan = plan_job(keys)
    assert (plan["task"], plan["parts"]["reference_model"] > 0, plan["not_modelled"]) == (task, has_reference, [])


@pytest.mark.parametrize(
    "keys", [{**TRL, "num_generations": 8}, {**LLAMA_FACTORY, "stage": "ppo"}, {**AXOLOTL, "rl": "grpo"}]
)
def test_training_that_generates_gets_no_verdict(keys):
    assert plan_job(keys)["not_modelled"]


def test_the_fewest_frozen_layers_also_fit_the_host():
    def plan(host, n=0):
        offload = zero_config(3, offload=True)
        return plan_memory("m", seq_len=8, gpus=1, gpu_memory="24GB", host_memory=host, config=offload, n=n)

    host = plan("1GB", n=2).host_bytes
    assert (plan(host).smallest_n, plan(host, n=2).fits, plan(host, n=1).fits) == (2, True, False)


@pytest.mark.cpu
def test_8_bit_adam_takes_what_bitsandbytes_holds_with_an_embedding_in_32_bits():
    pytest.importorskip("bitsandbytes")
    sizes = dict(vocab_size=4000, hidden_size=128, intermediate_size=256, tie_word_embeddings=True)
    run = tiny.train(tiny.model(**sizes), optim="adamw_bnb_8bit", max_steps=1)
    held = sum(state[key].nbytes for state in run.optimizer.state.values() for key in ("state1", "state2"))
    tiny.config(**sizes).save_pretrained("m")
    plan = plan_memory("m", seq_len=8, gpu_memory="24GB", optim="adamw_bnb_8bit")
    assert plan.parts["optimizer_state"] == pytest.approx(held, rel=0.01)


def test_a_dtype_that_only_the_text_config_has_is_the_one_that_auto_loads():
    llava().bfloat16().save_pretrained("vlm")
    config = tiny.AutoConfig.from_pretrained("vlm")
    config.dtype, config.text_config.dtype = None, torch.bfloat16
    config.save_pretrained("vlm")
    loaded = AutoModelForImageTextToText.from_pretrained("vlm", dtype="auto")
    parts = plan_memory("vlm", seq_len=8, gpu_memory="24GB", dtype="auto").parts
    assert parts["frozen_weights"] + parts["trainable_weights"] == sum(weight.nbytes for weight in loaded.parameters())


@pytest.mark.parametrize("pattern", [r"model.layers.[\d]+.self_attn.(q|v)_proj", r".*\.\d{1,2}\.mlp\.up_proj"])
@pytest.mark.parametrize(
    "keys",
    [
        lambda it: {**AXOLOTL, "adapter": "lora", "lora_r": 8, "lora_target_modules": it},
        lambda it: {**SWIFT, "target_regex": it},
    ],
)
def test_loras_targets_may_be_a_regular_expression(keys, pattern):
    from peft import LoraConfig, get_peft_model

    real, _ = get_peft_model(tiny.model(), LoraConfig(r=8, target_modules=pattern)).get_nb_trainable_parameters()
    assert plan_job(keys(pattern))["trainable_parameters"] == real
