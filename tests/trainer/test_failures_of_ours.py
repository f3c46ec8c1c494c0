"""Advice cannot hurt: it runs no kernel of the user's, holds no step up, and its failure is one line."""

import os
import threading
from importlib import import_module

import psutil
import pytest
from torch._subclasses.fake_tensor import FakeTensor
from transformers.models.llama import modeling_llama

from helpers import tiny
from helpers.folders import SAVING
from helpers.models import from_bf16
from hf_freeze import FreezeError, FreezeTopN, LintConfig, plan_memory, verify_checkpoint
from hf_freeze.planning.tracing import trace_process

TIGHT = "200KB"


@pytest.fixture
def stand_ins_seen(monkeypatch):
    """Patches a kernel in as Liger does: into the class, and into the module's namespace."""
    seen, norm, rotate = [], modeling_llama.LlamaRMSNorm.forward, modeling_llama.apply_rotary_pos_emb

    def patched(original):
        def kernel(*args, **kwargs):
            seen.extend(arg for arg in args if isinstance(arg, FakeTensor) or getattr(arg, "is_meta", False))
            return original(*args, **kwargs)

        return kernel

    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", patched(norm))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", patched(rotate))
    monkeypatch.setattr(modeling_llama, "LlamaMLP", type("LlamaMLP", (modeling_llama.LlamaMLP,), {}))
    return seen


@pytest.mark.smoke
def test_no_patched_kernel_meets_a_stand_in_and_the_prediction_is_still_traced(stand_ins_seen, capsys):
    plan = plan_memory(
        tiny.saved_model(use_cache=False),
        seq_len=10,
        gpu_memory="1GB",
        use_cpu=True,
        per_device_train_batch_size=2,
        padded=False,
    )
    with tiny.warned() as warnings:
        tiny.train(tiny.model(), FreezeTopN(1, gpu_memory=int(plan.by_n[3] * 1.02)), use_cpu=True)
    tiny.train(tiny.with_lora(tiny.model()), FreezeTopN("auto", gpu_memory="80GB"))
    assert plan.traced and not stand_ins_seen
    assert f"need {plan.by_n[1] / 1024:.1f} KiB" in warnings[0] and "not modelled" not in capsys.readouterr().err


def test_training_does_not_wait_for_the_prediction_unless_strict(monkeypatch):
    stepped, trace = threading.Event(), trace_process.shared.trace
    monkeypatch.setattr(trace_process.shared, "trace", lambda *args: stepped.wait(60) and trace(*args))
    steps_before_the_warning = []
    with tiny.warned() as warnings:
        note = tiny.on(
            "step_end", lambda state, **_: (steps_before_the_warning.append(state.global_step), stepped.set()), 2
        )
        tiny.train(tiny.model(), FreezeTopN(1, gpu_memory=TIGHT), note)
    assert steps_before_the_warning == [2] and stepped.is_set() and "[does-not-fit]" in warnings[0]
    run = tiny.trainer(tiny.model(), FreezeTopN(1, gpu_memory=TIGHT), LintConfig(strict=True))
    with pytest.raises(FreezeError, match="does-not-fit"):
        run.train()
    assert run.optimizer is None


@pytest.mark.parametrize("card", ["80GB", TIGHT])
@pytest.mark.own_tracer
def test_a_roomy_run_starts_no_process_and_an_interrupted_one_leaves_none(card):
    def children():
        return [child for child in psutil.Process().children() if "trace_process" in " ".join(child.cmdline())]

    def interrupt(**_):
        assert card == TIGHT or not children()
        raise KeyboardInterrupt

    trace_process.shared.stop()
    with pytest.raises(KeyboardInterrupt):
        tiny.train(tiny.model(), FreezeTopN(1, gpu_memory=card), tiny.on("step_end", interrupt, 3))
    assert not children()


def test_a_child_that_dies_leaves_a_rough_estimate_and_says_so(monkeypatch, capsys):
    trace_process.shared.stop()
    monkeypatch.setattr("sys.executable", "/bin/false")
    assert tiny.train(tiny.model(), FreezeTopN("auto", gpu_memory="80GB")).state.global_step == 3
    assert "could not be traced" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        "trainer.advice:model_facts",
        "trainer.advice:run_rules",
        "planning.meta_twin:Estimator",
        "trainer.setup:describe",
        "trainer.setup:exemptions_for_data",
        "storage.narrowing:narrowable",
        "trainer.steps:find_expert_blocks",
        "trainer.tokens:TokenNeeds",
        "trainer.steps:GradientAudit.finish",
        "trainer.steps:audit_engine",
        "schedule.prefix:WeightWatch",
        "schedule.cached_prefix:pieces_of",
        "schedule.cache:CacheStore.put",
        "trainer.managed:ExpectedWeights",
        "trainer.save_checks:take_fingerprints",
        "trainer.saves:DiskSpace.check",
        "trainer.slim:why_not_slim",
        "checkpoints.verifying.parallel_scanner:scan",
        "checkpoints.verifying.value_checks:check_values",
        "checkpoints.records.record:asdict",
        "checkpoints.verifying.divergence:DivergenceWatch._count",
    ],
)
def test_a_failure_in_a_check_or_an_optimization_is_a_line_and_the_run_goes_on(name, monkeypatch, capsys):
    def fail(*_, **__):
        raise ZeroDivisionError("planted")

    settings = {**SAVING, "max_steps": 4, "bf16": True}
    reference = tiny.train(tiny.by_hand(from_bf16(), *tiny.llama_prefix()), folder="plain", **settings)
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    module = import_module(f"hf_freeze.{module}")
    monkeypatch.setattr(getattr(module, owner) if owner else module, attribute, fail)
    with tiny.warned() as warnings:
        callback = FreezeTopN(2, slim_checkpoints=True, cache_dir="cache", gpu_memory="80GB")
        tiny.train(from_bf16(), callback, **settings).save_model()
        run = tiny.train(from_bf16(), callback, resume="out/checkpoint-2", **settings)
    tiny.assert_same_weights(run.model, reference.model)
    said = capsys.readouterr().err + "".join(warnings)
    assert (
        "planted" in said and "Traceback" not in said and not [name for name in os.listdir("out") if "corrupt" in name]
    )


@pytest.mark.skipif(not tiny.V5, reason="transformers 4 stores experts under their own names")
@pytest.mark.parametrize("way", ["resume", "best"])
def test_weights_that_cannot_all_be_restored_stop_the_run(way, monkeypatch):
    def no_room(*_, **__):
        raise MemoryError("no room for a second copy")

    best = dict(eval_data=tiny.samples(2), eval_strategy="steps", eval_steps=2, load_best_model_at_end=way == "best")
    if way == "resume":
        tiny.train(tiny.model("mixtral"), FreezeTopN(2), **SAVING)
    subject = tiny.model("mixtral")
    monkeypatch.setattr(type(subject), "from_pretrained", no_room)
    with pytest.raises(FreezeError, match="Only part of .*checkpoint-.*no room.*do not save it"):
        tiny.train(subject, FreezeTopN(2), resume="out/checkpoint-2" if way == "resume" else None, **SAVING, **best)


def test_weights_that_cannot_be_given_their_dtype_again_stop_the_run(monkeypatch):
    def break_the_cast(**_):
        monkeypatch.setattr("hf_freeze.storage.recast_weights.RecastWeights._cast", lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        tiny.train(from_bf16(), FreezeTopN(2), tiny.on("train_end", break_the_cast), bf16=True)


def test_a_record_that_cannot_be_written_leaves_no_earlier_one(monkeypatch):
    run = tiny.train(tiny.model(), FreezeTopN(2))
    run.save_model()
    run.train()
    monkeypatch.setattr("hf_freeze.checkpoints.records.record.asdict", lambda _: 1 / 0)
    run.save_model()
    assert verify_checkpoint("out").verdict == "ok"
