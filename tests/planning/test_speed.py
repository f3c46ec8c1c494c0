"""Predicted times: against the H100's steps, and what they say of the link, the disk and other GPUs."""

import itertools
import re
from unittest import mock

import pytest
from torch.utils.flop_counter import FlopCounterMode

from helpers import tiny
from helpers.models import ONE, reported
from hf_freeze import FreezeTopN, freeze, plan_memory
from hf_freeze.config.cards import card_like
from hf_freeze.planning import plan as planning
from hf_freeze.planning.recipes.recipe_search import RecipeSearch
from planner_on_h100 import STEPS, predicted_seconds

STREAMED_70B = {**ONE, "dtype": "bf16", "stream_weights": True, "lora_rank": 16, "lora_targets": "all-linear"}


@pytest.fixture(autouse=True)
def without_recipes():
    """The search takes most of a plan's time, and has no part in these figures."""
    with mock.patch.object(RecipeSearch, "best", return_value=[]):
        yield


def small_plan(**changes):
    tiny.config(hidden_size=1024, intermediate_size=4096, num_hidden_layers=8, dtype="bfloat16").save_pretrained("m")
    return plan_memory("m", **{**ONE, "dtype": "bf16", "gpus": 1, **changes})


@pytest.mark.slow
@pytest.mark.skipif(not tiny.V5, reason="they ran under transformers 5")
def test_each_h100_step_is_within_a_quarter_and_their_order_is_right():
    times = [(row["step_seconds"], predicted_seconds(row)) for row in STEPS]
    assert [predicted for _, predicted in times] == pytest.approx([measured for measured, _ in times], rel=0.25)
    for (short, predicted_short), (long, predicted_long) in itertools.combinations(sorted(times), 2):
        assert long < 1.25 * short or predicted_short < predicted_long


@pytest.mark.parametrize(("n", "checkpointed"), [(0, False), (3, False), (3, True)])
def test_the_traced_products_are_those_that_torch_counts_in_a_real_step(n, checkpointed):
    subject = tiny.model(num_hidden_layers=6, use_cache=False, attn_implementation="eager").train()
    subject.config.save_pretrained("m")
    settings = dict(seq_len=16, per_device_train_batch_size=2, padded=False, attn_implementation="eager")
    with mock.patch.object(planning, "predict_speed", wraps=planning.predict_speed) as predicting:
        plan_memory("m", n=n, gpu_memory="H100", gradient_checkpointing=checkpointed, **settings)
    _, estimator, run_settings, *_ = predicting.call_args.args
    work = estimator.work(run_settings, n)
    parts = [*work.forward, *work.backward, work.outside]
    traced = sum(operation.flops * count for part in parts for operation, count in part.items())

    if checkpointed:
        subject.gradient_checkpointing_enable({"use_reentrant": False})
    freeze(subject, n)
    ids = tiny.torch.stack([sample["input_ids"] for sample in tiny.samples(2, 16)])
    with FlopCounterMode(display=False) as counter:
        subject(input_ids=ids, labels=ids).loss.backward()
    assert traced == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_the_figures_agree_with_each_other():
    plan = small_plan(gpus=2, gradient_accumulation_steps=3, max_steps=900)
    assert plan.tokens_per_second * plan.step_seconds == pytest.approx(2 * 3 * 2048)
    assert plan.hours == pytest.approx(plan.step_seconds / 4)
    by_tokens = small_plan(total_tokens="3.6e9")
    assert by_tokens.hours == pytest.approx(1e6 / by_tokens.tokens_per_second)
    assert small_plan().hours is None and small_plan(use_cpu=True).step_seconds is None


def test_cards_of_one_size_are_told_apart_by_name():
    by_size, a100, h100 = (small_plan(gpu_memory=card) for card in ("80GB", "A100-80GB", "H100"))
    assert (by_size.card, by_size.step_seconds) == ("A100-80GB", a100.step_seconds)
    assert h100.card == "H100" and h100.step_seconds < a100.step_seconds


@pytest.mark.parametrize(
    ("name", "gib", "card"),
    [
        ("NVIDIA H100 80GB HBM3", 79.2, "H100"),
        ("NVIDIA A100-SXM4-40GB", 39.4, "A100-40GB"),
        ("NVIDIA A10G", 22.0, "A10G"),
        ("NVIDIA GeForce RTX 4090", 23.6, "4090"),
        ("NVIDIA L40S", 44.4, "L40S"),
        ("Tesla V100-SXM2-16GB", 15.8, "T4"),
    ],
)
def test_a_detected_card_is_known_by_its_name_or_else_its_size(name, gib, card):
    assert card_like(int(gib * 2**30), name).name == card


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bf16": False, "dtype": "fp32", "gpu_memory": "A100-80GB"}, "fp32 arithmetic; --bf16 would"),
        ({"seq_len": 16}, "small kernels"),
        ({"gpus": 8, "zero_stage": 3, "gpu_memory": "L4", "seq_len": 256}, "between the GPUs"),
        ({"deepspeed": "zero3_offload"}, "the offload"),
    ],
)
def test_the_bottleneck_is_named(changes, words):
    assert words in small_plan(**changes).bottleneck


def test_a_step_of_dpo_has_two_sequences_and_a_reference_pass():
    job = dict(args="--dataset_name d --max_length 2048", gpu_memory="L4", chunked_loss=True)
    sft, dpo = small_plan(**job, per_device_train_batch_size=2), small_plan(**job, loss_type="sigmoid")
    assert dpo.step_seconds / sft.step_seconds == pytest.approx(1.25, abs=0.08)


@pytest.mark.slow
def test_the_accumulation_that_is_advised_does_hide_the_copies():
    def plan(**changes):
        return plan_memory(reported("llama-3-70b"), **{**STREAMED_70B, "gpu_memory": "4090", "gpus": 1, **changes})

    short = plan(seq_len=512)
    advised = int(re.search(r"to the GPU; --gradient_accumulation_steps (\d+) would", short.bottleneck)[1])
    hidden, far_more = (plan(seq_len=512, gradient_accumulation_steps=steps) for steps in (advised, 64))
    assert short.tokens_per_second < hidden.tokens_per_second / 2
    assert hidden.tokens_per_second == pytest.approx(far_more.tokens_per_second, rel=0.02)

    from_disk = plan(seq_len=512, host_memory="32GB")
    in_files = float(re.search(r"from the disk; ([\d.]+) GiB more", from_disk.bottleneck)[1]) * 2**30
    assert from_disk.step_seconds == pytest.approx(2 * in_files / 5e9, rel=0.05)


@pytest.mark.card
def test_a_run_on_a_card_gives_its_speed_beside_the_prediction(capsys):
    tiny.train(tiny.model(), FreezeTopN(2, gpu_memory="16GB"))
    assert re.search(r"[\d,]+ tokens a second \([\d,]+ predicted for the \w+\)", capsys.readouterr().err)
    tiny.train(tiny.model(), FreezeTopN(2, gpu_memory="16GB"), use_cpu=True)
    assert "tokens a second;" in capsys.readouterr().err
