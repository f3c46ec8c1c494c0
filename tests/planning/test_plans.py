"""The planner against real runs, on the reported runs at full size, and under Trainer."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from helpers import tiny, two_ranks
from helpers.models import ONE, reported
from hf_freeze import FreezeError, FreezeTopN, plan_memory
from planner_accuracy import SetUp, compare

BOTH_OFFLOADS = two_ranks.zero_config(3, offload=True)


def finding(plan, code):
    return next(finding for finding in plan.findings if finding.code == code)


@pytest.mark.parametrize(
    "setup",
    [
        SetUp("dense", 0, seq_len=96),
        SetUp("dense", 4, True, "mixed", seq_len=96),
        SetUp("dense", 4, True, "masters", seq_len=96),
        SetUp("MoE", 4, seq_len=96),
        SetUp("dense", 2, seq_len=96, train_every=2),
        SetUp("dense", 0, True, "mixed", seq_len=96, train_every=3),
        SetUp("tied", 6, True, lora=8, accumulation=2, seq_len=96),
    ],
    ids=str,
)
def test_the_peak_is_that_of_a_real_run(setup):
    measured, plan = compare(setup)
    assert plan.traced and plan.peak_tensor_bytes == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
def test_reported_run_1_fits_at_full_size():
    qwen = plan_memory(reported("qwen-72b"), gpus=8, zero_stage=3, **ONE)
    assert qwen.traced and qwen.total_parameters == 72_287_920_128 and not qwen.fits
    assert 40 <= qwen.smallest_n <= 60 and list(qwen.by_n.values()) == sorted(qwen.by_n.values(), reverse=True)
    mixtral = plan_memory(reported("wizardlm-8x22b"), gpus=24, zero_stage=3, n=-1, **ONE)
    assert mixtral.traced and mixtral.total_parameters == 140_620_634_112 and mixtral.fits


@pytest.mark.slow
def test_reported_run_2_needs_checkpointing_and_no_offload():
    config = {**BOTH_OFFLOADS, "fp16": {"enabled": True}, "activation_checkpointing": {"cpu_checkpointing": True}}
    settings = dict(gpus=4, gpu_memory="24GB", host_memory="256GB", seq_len=2048, per_device_train_batch_size=1)
    settings |= dict(config=config, dtype="float16", lora_rank=8, lora_targets="query_key_value")
    plan = plan_memory(reported("chatglm-6b"), **settings)
    assert {"inert-checkpointing", "offload"} <= tiny.codes(plan.findings) and plan.trainable_parameters == 3_670_016
    mended = plan_memory("chatglm-6b", **settings, gradient_checkpointing=True)
    assert mended.fits and "fits without offload" in finding(mended, "offload").fix


@pytest.mark.slow
def test_reported_run_3_is_told_what_its_offload_is_worth():
    settings = {**ONE, "gpus": 8, "gradient_checkpointing": False, "gpu_memory": "79.35GiB"}
    bare = plan_memory(reported("deepseek-33b"), zero_stage=3, **settings)
    assert not bare.fits and bare.alternatives[0].flags == "--gradient_checkpointing"
    offloaded = plan_memory("deepseek-33b", config=BOTH_OFFLOADS, host_memory="1.2TB", **settings)
    roomy = next(n for n, total in bare.by_n.items() if total <= 0.9 * bare.gpu_memory_bytes)
    assert offloaded.fits and f"if you freeze {roomy} layers" in finding(offloaded, "offload").fix
    small = plan_memory(
        "deepseek-33b", config=BOTH_OFFLOADS, host_memory="256GB", **{**ONE, "gpus": 1, "gpu_memory": "48GB"}
    )
    assert finding(small, "offload").severity == "note" and "host-memory" in tiny.codes(small.findings)
    assert "--freeze_stream_weights" in finding(small, "offload").fix


@pytest.mark.slow
def test_reported_run_4_shards_nothing_and_is_given_its_n():
    settings = {**ONE, "gpus": 1, "fsdp": "full_shard auto_wrap", "dtype": "float32", "seq_len": 512}
    plan = plan_memory(reported("llama-7b"), **settings)
    assert not plan.fits and "single-process" in tiny.codes(plan.findings)
    assert plan.parts["optimizer_state"] == 8 * 6_738_415_616
    assert plan_memory("llama-7b", n=plan.smallest_n, **settings).fits
    assert plan.by_n[plan.smallest_n] <= 0.9 * plan.gpu_memory_bytes < plan.by_n[plan.smallest_n - 1]


@pytest.mark.slow
def test_the_ways_to_fit_come_least_harmful_first():
    plan = plan_memory(reported("llama-7b"), gpus=2, gpu_memory="24GB", seq_len=1024, bf16=True)
    assert [way.change.split()[-1] for way in plan.alternatives] == [
        "checkpointing",
        "accumulated",
        "2",
        "3",
        "optimizer",
        "CPU",
    ]
    for way in plan.alternatives[-2:]:
        pasted = plan_memory("llama-7b", gpus=2, gpu_memory="24GB", seq_len=1024, bf16=True, args=way.flags)
        assert (pasted.fits, pasted.peak_tensor_bytes) == (way.fits, way.peak_tensor_bytes)
    assert plan.alternatives[-1].fits


def test_a_plan_does_not_depend_on_those_before_it():
    tiny.config(num_hidden_layers=6).save_pretrained("m")
    shape = dict(seq_len=64, gpu_memory="80GB", n=2)
    first, checkpointed, again = (plan_memory("m", gradient_checkpointing=on, **shape) for on in (False, True, False))
    assert again.parts == first.parts and checkpointed.parts["activations"] < first.parts["activations"] / 2


def test_a_model_that_cannot_be_traced_gets_the_rougher_formula():
    AutoConfig.for_model("whisper", architectures=["WhisperForConditionalGeneration"]).save_pretrained("m")
    plan = plan_memory("m", seq_len=64, gpu_memory="80GB")
    assert not plan.traced and plan.parts["activations"] > 0 and "rougher" in plan.assumptions[-1]


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({"model_type": "lama"}, {}, "does not know.*Did you mean 'llama'"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, "--trust_remote_code"),
        ([], {}, "not a model config"),
        (None, {"gpu_memory": "big"}, "cannot be read as a size"),
        (None, {"seq_len": 0}, "seq_len must be"),
        (None, {"dtype": "int3"}, "dtype cannot be"),
        (None, {"optim": "adamm"}, "does not know the optimizer"),
        (None, {"bf61": True}, "no setting 'bf61'"),
        (None, {"n": 9}, "Cannot freeze 9 layers"),
    ],
)
def test_bad_input_gets_a_clear_error(config, changes, message):
    Path("config.json").write_text(json.dumps(tiny.config().to_dict() if config is None else config))
    with pytest.raises(FreezeError, match=message):
        plan_memory("config.json", **{"seq_len": 8, "gpu_memory": "80GB", **changes})


def test_an_unknown_or_gated_model_gets_a_clear_error(monkeypatch):
    import huggingface_hub

    with pytest.raises(FreezeError, match="not a local path"):
        plan_memory("./no/such/folder", seq_len=8, gpu_memory="80GB")

    def gated(*_):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    with pytest.raises(FreezeError, match="is gated"):
        plan_memory("someone/model", seq_len=8, gpu_memory="80GB")


def on_cpu(*callbacks, **changes):
    """A GPU's overhead would dwarf the differences between these tiny runs."""
    return tiny.train(tiny.model(), *callbacks, use_cpu=True, **changes)


def needs(n):
    tiny.config().save_pretrained("config")
    return plan_memory("config", seq_len=10, gpu_memory="1GB", use_cpu=True, per_device_train_batch_size=2).by_n[n]


def test_auto_freezes_the_fewest_that_fit_and_resume_keeps_the_choice():
    saving = dict(max_steps=4, save_strategy="steps", save_steps=2)
    expected = on_cpu(FreezeTopN(2), folder="expected", **saving)
    run = on_cpu(FreezeTopN("auto", gpu_memory=int(needs(2) * 1.07)), **saving)
    tiny.assert_same_run(run, expected)
    resumed = on_cpu(FreezeTopN("auto", gpu_memory="80GB"), resume="out/checkpoint-2", **saving)
    tiny.assert_same_weights(resumed.model, expected.model)


@pytest.mark.parametrize("lora", [False, True])
def test_auto_plans_for_a_model_that_holds_a_hooks_handle(lora, capsys):
    subject = tiny.with_lora(tiny.model()) if lora else tiny.model()
    subject.enable_input_require_grads()
    tiny.train(subject, FreezeTopN("auto", gpu_memory="80GB"), max_steps=1, **tiny.checkpointing("default"))
    printed = capsys.readouterr().err
    assert "auto: 0 frozen layers" in printed and "not modelled" not in printed and "not predicted" not in printed


def test_auto_asks_for_what_it_cannot_know():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(tiny.samples())

    with pytest.raises(FreezeError, match="--freeze_seq_len"):
        on_cpu(FreezeTopN("auto", gpu_memory="1GB"), data=Stream())
    assert on_cpu(FreezeTopN("auto", gpu_memory="1GB", seq_len=10), data=Stream()).state.global_step
    with pytest.raises(FreezeError, match="no number of frozen layers that fits"):
        on_cpu(FreezeTopN("auto", gpu_memory=1000))
    with pytest.raises(FreezeError, match="--freeze_gpu_memory"):
        on_cpu(FreezeTopN("auto"))


@pytest.mark.slow
def test_a_run_is_advised_spaced_layers_before_a_short_tail_and_they_fit():
    deep = dict(num_hidden_layers=16, hidden_size=64, intermediate_size=256)
    tiny.config(**deep).save_pretrained("config")
    shape = dict(seq_len=10, use_cpu=True, per_device_train_batch_size=2, gradient_checkpointing=True)
    limit = int(1.02 * plan_memory("config", gpu_memory="1GB", **shape).by_n[12])
    with tiny.warned() as warnings:
        tiny.train(tiny.model(**deep), FreezeTopN(1, gpu_memory=limit), use_cpu=True, **tiny.checkpointing("default"))
    n, k = map(int, re.search(r"Space .*FreezeTopN\((\d+), train_every=(\d+).*freeze 12 layers", warnings[0]).groups())
    fits = [plan_memory("config", n=n, train_every=k - less, gpu_memory=limit, **shape).fits for less in (0, 1)]
    assert (n, fits) == (4, [True, False])


def test_a_run_that_will_not_fit_is_warned_and_an_out_of_memory_error_gains_the_n():
    with tiny.warned() as warnings:
        on_cpu(FreezeTopN(1, gpu_memory=int(needs(3) * 1.02)))
    assert "[does-not-fit]" in warnings[0] and "FreezeTopN(3)" in warnings[0]

    def run_out(**_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory.\n.*with 1 layers frozen.*FreezeTopN\(2\)"):
        on_cpu(FreezeTopN(1), tiny.on("step_end", run_out))


def test_auto_and_smallest_n_are_one_number_at_every_size():
    sizes = [int(needs(n) * share) for n in range(4) for share in (0.99, 1.001, 1.03, 1.06)]
    shape = dict(seq_len=10, use_cpu=True, per_device_train_batch_size=2, padded=False)
    plans = [plan_memory("config", n="auto", gpu_memory=size, **shape) for size in sizes]
    assert {plan.smallest_n for plan in plans} >= {0, 1, 2, 3}
    for size, plan in zip(sizes, plans, strict=True):
        if plan.smallest_n is not None:
            run = on_cpu(FreezeTopN("auto", gpu_memory=size, lint=False), max_steps=1)
            trained = [layer.mlp.up_proj.weight.requires_grad for layer in run.model.model.layers]
            assert plan.fits and plan.n == plan.smallest_n == trained.count(False)


@pytest.mark.slow
def test_auto_buys_a_margin_with_whole_layers_and_not_with_adapters():
    def plan(n, size="80GB", **changes):
        return plan_memory(reported("qwen2.5-32b"), n=n, dtype="bfloat16", **{**ONE, "gpu_memory": size}, **changes)

    qlora = dict(lora_rank=16, lora_targets="all-linear", load_in_4bit=True, chunked_loss=True)
    assert plan("auto", plan(17, **qlora).total, **qlora).n == 17
    size = plan(56).total
    whole = plan("auto", size)
    assert whole.n == whole.smallest_n > 56 and whole.total <= 0.9 * size < whole.by_n[whole.n - 1]
