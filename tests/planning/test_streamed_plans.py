"""The planner adds up the same stream plan that the run applies."""

import pytest
from transformers import AutoConfig

from helpers import card, tiny
from helpers.models import ONE, reported
from helpers.streaming import loader, streamed, streamer_of, train
from hf_freeze import FreezeError, plan_memory
from hf_freeze.planning.memory.trained_on_host import PROCESS_BYTES

SMALL_CARD = {**ONE, "gpu_memory": "24GB", "dtype": "bf16", "stream_weights": True}


@pytest.mark.slow
def test_a_72b_model_fits_24_gb_and_the_plan_gives_the_hosts_share():
    name = reported("qwen-72b")
    plan = plan_memory(name, n=-1, also=["lm_head"], host_memory="256GB", **SMALL_CARD)
    layer = 2 * (4 * 8192**2 + 3 * 8192 * 24576)
    assert plan.fits and plan.parts["gathered_layers"] == pytest.approx(2 * layer, rel=0.01)
    assert plan.host_bytes == plan.streamed_bytes == pytest.approx(79 * layer + 2 * 152064 * 8192, rel=0.01)
    assert plan.visit_tokens == 11_000
    from_files = plan_memory(name, n=-1, also=["lm_head"], host_memory="64GB", **SMALL_CARD)
    assert from_files.fits and "from their files" in str(from_files.assumptions)
    assert from_files.host_bytes == pytest.approx(0.7 * 64 * 2**30, rel=0.01)


@pytest.mark.slow
def test_the_plan_gives_the_accumulation_that_hides_the_copies_and_the_inputs_that_wait():
    def plan(accumulated, host):
        settings = dict(lora_rank=16, gradient_accumulation_steps=accumulated, host_memory=host)
        return plan_memory(reported("llama-3-70b"), **settings, **SMALL_CARD)

    one, many, tight = plan(1, "512GB"), plan(16, "512GB"), plan(16, "32GB")
    assert "--gradient_accumulation_steps 2 hides" in str(one.assumptions)
    inputs = 16 * 82 * 2048 * 8192 * 2
    assert one.host_bytes == one.streamed_bytes and many.host_bytes == many.streamed_bytes + inputs
    assert tight.fits and "8 micro-batch(es) share" in str(tight.assumptions)


@pytest.mark.slow
def test_a_visit_of_experts_needs_more_tokens():
    assert 35_000 < plan_memory(reported("wizardlm-8x22b"), n=-1, **SMALL_CARD).visit_tokens < 44_000


@pytest.mark.slow
def test_a_larger_card_keeps_more_of_loras_base():
    plans = [
        plan_memory(reported("llama-7b"), lora_rank=8, **{**SMALL_CARD, "gpu_memory": size})
        for size in ("8GB", "12GB", "24GB")
    ]
    assert all(plan.fits for plan in plans)
    assert plans[0].streamed_bytes > plans[1].streamed_bytes > plans[2].streamed_bytes == 2 * 32000 * 4096


def test_sharding_is_refused():
    with pytest.raises(FreezeError, match="offload_param"):
        plan_memory(reported("llama-7b"), gpus=2, zero_stage=3, **SMALL_CARD)


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_keeps_and_freezes_what_its_plan_says(lora):
    load = loader(hidden_size=256, intermediate_size=512, num_hidden_layers=8, use_cache=False)
    settings = dict(seq_len=10, per_device_train_batch_size=2, gradient_checkpointing=True, use_cpu=not tiny.GPU)
    settings |= dict(stream_weights=True, **{"lora_rank": 4, "lora_targets": ["q_proj", "v_proj"]} if lora else {})
    least = plan_memory("base", n=0 if lora else -3, gpu_memory="1MB", **settings)
    usable_share = 0.9 if tiny.GPU else 0.95
    limit = int((least.total + (8.3e6 if lora else 0.3e6)) / usable_share)
    n = 0 if lora else "auto"
    plan = plan_memory("base", n=n, gpu_memory=limit, **settings)
    run = train(
        tiny.with_lora(load()) if lora else load(),
        streamed(n, gpu_memory=limit),
        max_steps=2,
        **tiny.checkpointing("default"),
    )
    streamer = streamer_of(run.model)
    assert len(streamer.layers) == (5 if lora else 8) and plan.n == 0
    assert sum(weight.nbytes for weight in streamer.weights) == plan.streamed_bytes


@pytest.mark.slow
def test_kept_layers_leave_room_for_the_longest_sample_and_for_evaluation():
    load = loader(vocab_size=4000, hidden_size=128, intermediate_size=256, use_cache=False)
    settings = dict(seq_len=10, per_device_train_batch_size=2, gradient_checkpointing=True, use_cpu=not tiny.GPU)
    limit = int(1.1 * plan_memory("base", gpu_memory="8GB", lora_rank=4, **settings).total)

    def streamed_layers(**changes):
        settings = dict(max_steps=1, **tiny.checkpointing("default"), **changes)
        return len(streamer_of(train(tiny.with_lora(load()), streamed(1, gpu_memory=limit), **settings).model).layers)

    assert streamed_layers(data=tiny.samples(9000)) == 1
    assert streamed_layers(data=tiny.samples(9000) + tiny.samples(1, length=300)) == 6
    assert streamed_layers(eval_data=tiny.samples(), per_device_eval_batch_size=64) == 6


MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
QWEN3_235B = dict(num_hidden_layers=94, hidden_size=4096, moe_intermediate_size=1536, num_experts=128, head_dim=128)
LARGE_MIXTURES = {
    "mixtral": dict(num_hidden_layers=56, hidden_size=6144, intermediate_size=16384, num_attention_heads=48),
    "qwen3_moe": dict(**QWEN3_235B, num_attention_heads=64),
    "gpt_oss": dict(quantization_config=MXFP4),
}
needs_v5 = pytest.mark.skipif(not tiny.V5, reason="transformers 4 does not stack experts")


def plan_for(kind, sizes, **changes):
    AutoConfig.for_model(kind, dtype="bfloat16", **sizes).save_pretrained(kind)
    return plan_memory(kind, **{**ONE, "gpu_memory": "24GB", "host_memory": "64GB", **changes})


@needs_v5
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes", "gpu_memory", "loading"),
    [
        ("mixtral", {}, "24GB", "255.0 GiB"),
        ("qwen3_moe", {}, "24GB", "426.0 GiB"),
        ("gpt_oss", {}, "24GB", "217.5 GiB"),
        ("gpt_oss", dict(num_hidden_layers=24, num_local_experts=32), "16GB", "36.6 GiB"),
    ],
)
def test_a_large_mixture_gets_a_recipe_and_the_truth_about_loading(kind, sizes, gpu_memory, loading):
    plan = plan_for(kind, {**LARGE_MIXTURES[kind], **sizes}, gpu_memory=gpu_memory, gradient_accumulation_steps=16)
    best = plan.recipes[0]
    assert best.name == "LoRA with nothing frozen" and "--freeze_stream_weights" in best.flags
    assert best.host_bytes <= 64 * 2**30 and f"otherwise loading takes {loading}" in str(best.caveats)
    assert ("from their files" in str(best.caveats)) == (gpu_memory == "24GB")


@needs_v5
@pytest.mark.slow
def test_a_layer_that_fills_the_card_is_named_as_the_obstacle():
    plan = plan_for("deepseek_v3", dict(num_hidden_layers=8, quantization_config={"quant_method": "fp8"}))
    assert not plan.recipes and "alone takes 21.4 GiB" in plan.findings[0].fix


@needs_v5
@pytest.mark.card
def test_lora_on_fused_experts_is_traced_and_predicts_the_cards_peak():
    from peft import LoraConfig, get_peft_model

    load = loader("mixtral", hidden_size=128, intermediate_size=512, num_hidden_layers=4, use_cache=False)
    settings = dict(seq_len=64, per_device_train_batch_size=1, gradient_checkpointing=True, padded=False)
    plan = plan_memory("base", lora_rank=4, lora_targets="all-linear", gpu_memory="8GB", **settings)
    with card.measured() as usage:
        subject = get_peft_model(tiny.with_one_kernel(load()), LoraConfig(r=4, target_modules="all-linear"))
        tiny.train(subject, data=tiny.samples(4, 64), per_device_train_batch_size=1, **tiny.checkpointing("default"))
    assert plan.traced and any("experts" in name and "lora" in name for name, _ in subject.named_parameters())
    assert plan.peak_tensor_bytes == pytest.approx(usage.peak, rel=0.05)


@pytest.mark.slow
def test_a_70b_in_4_bits_is_pinned_on_a_64_gb_host_and_moves_a_quarter_of_the_bytes():
    config = AutoConfig.from_pretrained(reported("llama-3-70b"))
    config.quantization_config = dict(quant_method="bitsandbytes", load_in_4bit=True, bnb_4bit_use_double_quant=True)
    config.save_pretrained("nf4")
    plan = plan_memory("nf4", lora_rank=16, host_memory="64GB", **SMALL_CARD)
    assert plan.fits and plan.host_bytes < 35 * 2**30 and "from their files" not in str(plan.assumptions)
    assert plan.visit_tokens == pytest.approx(11_000 / 4, rel=0.05)


def test_layers_that_train_on_the_host_take_8_bytes_a_parameter_there_and_6_with_8_bit_adam():
    tiny.config(hidden_size=2048, intermediate_size=8192, num_hidden_layers=12).save_pretrained("m")
    settings = {**SMALL_CARD, "gpu_memory": "1GB", "seq_len": 16, "n": 0}
    usual, small = plan_memory("m", **settings), plan_memory("m", optim="adamw_bnb_8bit", **settings)
    per_parameter = [(plan.host_bytes - PROCESS_BYTES) / plan.trainable_parameters for plan in (usual, small)]
    assert per_parameter == pytest.approx([8, 6], rel=0.01)
    assert "trainable layers 0-11" in str(usual.assumptions)


def test_an_offload_on_one_gpu_is_told_of_streaming():
    def advice(gpus):
        settings = {**ONE, "gpu_memory": "3GB", "seq_len": 16, "dtype": "bf16", "gpus": gpus, "config": config}
        return next(finding for finding in plan_memory("m", **settings).findings if finding.code == "offload").fix

    tiny.config(hidden_size=2048, intermediate_size=8192, num_hidden_layers=12).save_pretrained("m")
    config = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}, "bf16": {"enabled": True}}
    assert "less CPU RAM if you drop DeepSpeed and pass --freeze_stream_weights" in advice(gpus=1)
    assert "stream_weights" not in advice(gpus=2)


# The reported runs that wanted whole layers: the model, its frozen layers, one card and its host.
@pytest.mark.slow
@pytest.mark.parametrize(
    "name, n, gpu, host, fits",
    [
        ("llama-7b", 0, "4090", "64GB", True),
        ("deepseek-33b", 0, "A100-80GB", "256GB", True),
        ("qwen-72b", 40, "A100-80GB", "384GB", True),
        ("wizardlm-8x22b", 28, "A100-80GB", "768GB", True),
        ("wizardlm-8x22b", 28, "A100-80GB", "256GB", False),
    ],
)
def test_each_reported_run_has_a_recipe_for_one_card(name, n, gpu, host, fits):
    machine = dict(gpus=1, gpu_memory=gpu, host_memory=host, gradient_accumulation_steps=16)
    plan = plan_memory(reported(name), n=n, **SMALL_CARD | machine)
    assert plan.fits == fits and tiny.codes(plan.findings) == (set() if fits else {"host-memory"})
    assert plan.smallest_n <= n if fits else plan.smallest_n > n
