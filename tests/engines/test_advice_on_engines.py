"""The planner and the linter against real engines."""

import pytest
import torch

from helpers import tiny, two_ranks
from helpers.alarms import alarms
from helpers.two_ranks import launch, load_base, observe
from hf_freeze import FreezeTopN, LintConfig, VerifyCheckpoints, plan_memory

pytestmark = pytest.mark.slow


def bytes_held(engine, bf16):
    sizes = {}

    def count(**_):
        for kind, tensors in two_ranks.held(run).items():
            sizes[kind] = max(sizes.get(kind, 0), sum(tensor.nbytes for tensor in tensors))

    def count_transient(step):
        def counting(*args, **kwargs):
            parts = (part for group in run.model_wrapped.optimizer.averaged_gradients.values() for part in group or ())
            whole = [weight.grad for weight in run.model.parameters() if weight.grad is not None]
            sizes["gradients"] = max(sizes.get("gradients", 0), sum(tensor.nbytes for tensor in whole or parts))
            return step(*args, **kwargs)

        return counting

    def watch_zero(**_):
        if engine in ("zero1", "zero2"):
            optimizer = run.model_wrapped.optimizer
            optimizer.step = count_transient(optimizer.step)
            optimizer.reduce_gradients = count_transient(optimizer.reduce_gradients)

    watchers = (tiny.on("train_begin", watch_zero), tiny.on("pre_optimizer_step", count))
    run = two_ranks.trainer(engine, load_base, FreezeTopN(2), *watchers, bf16=bf16, max_steps=2)
    run.train()
    two_ranks.assert_engine(run, engine)
    return sizes


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3", "fsdp2"])
def test_model_states_are_what_real_engines_hold(engine, bf16):
    tiny.model(hidden_size=128, intermediate_size=256).bfloat16().float().save_pretrained("base")
    held = two_ranks.launch(bytes_held, engine, bf16)[0]
    stage = two_ranks.ENGINES[engine].get("stage")
    shape = dict(seq_len=10, gpus=2, gpu_memory="80GB", dtype="float32", n=2)
    parts = plan_memory("base", **shape, zero_stage=stage, config=None if stage else {"version": 2}, bf16=bf16).parts
    assert parts["frozen_weights"] + parts["trainable_weights"] == pytest.approx(held["weights"], rel=0.02)
    assert parts["optimizer_state"] == pytest.approx(held["adam"] + held.get("masters", 0), rel=0.02)
    assert parts["gradients"] == pytest.approx(held["gradients"], rel=0.02)


def auto_on_unequal_cards(engine, smaller):
    memory = smaller if torch.distributed.get_rank() else "80GB"
    run = two_ranks.trainer(engine, load_base, FreezeTopN("auto", gpu_memory=memory), max_steps=1)
    run.train()
    two_ranks.assert_engine(run, engine)
    return run.state.log_history[0]["frozen_parameters"], two_ranks.printed()


def test_auto_is_the_same_on_every_rank():
    shape = dict(seq_len=10, gpus=2, gpu_memory="8GB", use_cpu=not tiny.GPU, per_device_train_batch_size=2, n=2)
    plan = plan_memory(tiny.saved_model(), config=two_ranks.zero_config(3), **shape)
    (first, report), (second, _) = two_ranks.launch(auto_on_unequal_cards, "zero3", plan.by_n[2] + 100)
    assert first == second == plan.total_parameters - plan.trainable_parameters and "auto: 2 frozen layers" in report


def linted_under(engine, **changes):
    run = two_ranks.trainer(engine, load_base, LintConfig(), max_steps=1, **changes)
    with tiny.warned() as warnings:
        run.train()
    two_ranks.assert_engine(run, engine)
    return warnings, two_ranks.printed()


def test_a_live_engine_is_linted_once_on_the_main_process():
    tiny.saved_model()
    (warnings, _), (other_warnings, _) = two_ranks.launch(linted_under, "zero3-offload")
    assert len(warnings) == 2 and all("[offload]" in text for text in warnings) and not other_warnings
    assert "[zero-init]" in two_ranks.launch(linted_under, "zero3-late")[0][1]
    for engine in ("zero3", "fsdp2"):
        assert "config: no problems found" in two_ranks.launch(linted_under, engine)[0][1]


def resumed_at_a_new_rate(engine):
    """The rates of a resume's steps, and the codes that it and a run with shifted labels are told on this rank."""
    rates, settings = [], dict(max_steps=4, save_strategy="steps", save_steps=2)
    observe(engine, load_base, FreezeTopN(2), **settings)
    noting = tiny.on("pre_optimizer_step", lambda optimizer, **_: rates.append(optimizer.param_groups[0]["lr"]))
    data = [{**sample, "labels": sample["labels"].roll(-1)} for sample in tiny.samples()]
    callbacks = FreezeTopN(2), VerifyCheckpoints(resume_at_new_rate=True), noting
    settings |= dict(resume="out/checkpoint-2", learning_rate=1e-4, data=data)
    return rates, alarms(lambda: observe(engine, load_base, *callbacks, **settings))


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp2"])
def test_a_resume_takes_a_new_rate_on_every_rank_and_the_data_is_judged_once(engine):
    tiny.saved_model()
    (rates, codes), (other_rates, other_codes) = launch(resumed_at_a_new_rate, engine)
    assert rates == other_rates == pytest.approx([5e-5, 2.5e-5])
    assert codes == {"shifted-labels"} and not other_codes
