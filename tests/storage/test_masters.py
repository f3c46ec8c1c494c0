"""trainable_dtype: a model loaded in 16 bits learns through fp32 masters, and is saved as it was loaded."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.folders import SAVING
from helpers.models import with_masters
from hf_freeze import FreezeError, FreezeTopN, plan_memory, verify_checkpoint

SLOWLY = dict(learning_rate=1e-5, bf16=True)


def masters(n=2, **options):
    return FreezeTopN(n, trainable_dtype="float32", **options)


def dtypes_in(folder):
    return {tensor.dtype for path in tiny.Path(folder).glob("*.safetensors") for tensor in load_file(path).values()}


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gemma2"])
@pytest.mark.parametrize("mode", ["off", "reentrant", "non-reentrant"])
@pytest.mark.parametrize("bf16", [True, False])
def test_the_run_is_that_of_masters_made_by_hand(kind, mode, bf16):
    reference = tiny.train(with_masters(tiny.model(kind).bfloat16()), **SLOWLY)
    settings = {**SLOWLY, "bf16": bf16, **tiny.checkpointing(mode)}
    with tiny.warned() as warnings:
        run = tiny.train(tiny.model(kind).bfloat16(), masters(), save_strategy="steps", **settings)
    tiny.assert_same_weights(
        AutoModelForCausalLM.from_pretrained("out/checkpoint-3", dtype=torch.float32), reference.model.float()
    )
    tiny.assert_same_weights(run.model, reference.model.bfloat16())
    assert not warnings and not {"save_pretrained", "_hf_freeze_held_weights"} & vars(run.model).keys()


def test_they_keep_updates_that_would_round_away():
    def share_moved(callback):
        run = tiny.train(
            tiny.model().bfloat16(), callback, **SLOWLY, max_steps=40, lr_scheduler_type="cosine", weight_decay=0
        )
        return (tiny.weights(run.model)["lm_head.weight"] != tiny.model().bfloat16().lm_head.weight).float().mean()

    with tiny.warned() as warnings:
        assert share_moved(masters()) > 1.5 * share_moved(FreezeTopN(2, rounding="nearest"))
    assert len(warnings) == 1 and "bf16-rounding" in warnings[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("mixtral", {}),
        ("llama", {"slim_checkpoints": True}),
        ("gemma2", {"n": "auto", "gpu_memory": "80GB"}),
    ],
)
@pytest.mark.smoke
def test_checkpoints_resume_exactly_and_the_final_save_is_as_loaded(kind, options):
    base = AutoModelForCausalLM.from_pretrained(tiny.saved_model(kind=kind), dtype=torch.bfloat16)
    tiny.train(base, masters(**options), **SLOWLY, **SAVING, folder="unbroken")
    subject = AutoModelForCausalLM.from_pretrained("unbroken/checkpoint-2", dtype="auto")
    save = tiny.on("step_end", lambda **_: run.save_model("in-mid-run"), step=5)
    run = tiny.trainer(subject, masters(**options), save, **SLOWLY, **SAVING)
    run.train("unbroken/checkpoint-2")
    ends = (
        AutoModelForCausalLM.from_pretrained(f"{out}/checkpoint-6", dtype=torch.float32) for out in ("out", "unbroken")
    )
    tiny.assert_same_weights(*ends)
    run.save_model()
    assert torch.float32 in dtypes_in("out/checkpoint-6") and dtypes_in("out") == dtypes_in("in-mid-run") == {
        torch.bfloat16
    }
    assert load_file("out/model.safetensors").keys() == load_file("in-mid-run/model.safetensors").keys()
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out", dtype="auto"), run.model)
    assert verify_checkpoint("out").findings == []


def test_with_the_cache_and_an_untied_head():
    def run_with(**options):
        subject = tiny.model(tie_word_embeddings=True).bfloat16()
        return tiny.train(subject, masters(untie_head=True, **options), data=tiny.samples(4), max_steps=12, **SLOWLY)

    with tiny.warned() as warnings:
        tiny.assert_same_run(run_with(cache_dir="cache"), run_with(), 1e-3)
    assert not warnings and list(tiny.Path("cache").glob("*/*/*"))


@pytest.mark.skipif(not tiny.V5, reason="transformers 4 has no fused experts")
@pytest.mark.parametrize("bf16", [True, False])
def test_every_product_of_fused_experts_is_in_16_bits(bf16):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "grouped_mm" in str(function):
                dtypes.add(args[1].dtype)
            return function(*args, **kwargs or {})

    run, dtypes = tiny.trainer(tiny.model("mixtral").bfloat16(), masters(lint=False), bf16=bf16), set()
    with Products():
        run.train()
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize("options", [{}, {"stream_weights": True}, {"slim_checkpoints": True}], ids=str)
def test_a_wish_for_fsdp_that_one_process_cannot_meet_is_only_a_warning(options, monkeypatch):
    reference = tiny.train(with_masters(tiny.model().bfloat16()), **SLOWLY)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with tiny.warned() as warnings:
        run = tiny.train(tiny.model().bfloat16(), masters(**options), **SLOWLY)
    tiny.assert_same_weights(run.model, reference.model.bfloat16())
    assert len(warnings) == 1 and "[single-process]" in warnings[0]


def test_a_model_in_fp32_is_left_as_it_is():
    tiny.assert_same_run(tiny.train(tiny.model(), masters()), tiny.train(tiny.model(), FreezeTopN(2)))


def test_what_cannot_work_is_refused():
    with pytest.raises(FreezeError, match="trainable_dtype can only be 'float32', not 'bfloat16'"):
        FreezeTopN(2, trainable_dtype="bfloat16")
    with pytest.raises(FreezeError, match="Pass --fp16"):
        tiny.train(tiny.model().half(), FreezeTopN(2, trainable_dtype=torch.float32))
    run = tiny.trainer(tiny.model().bfloat16(), masters())
    run.args._n_gpu = 2
    with pytest.raises(FreezeError, match="DataParallel.*torchrun"):
        run.train()


def test_the_planner_counts_the_masters():
    settings = dict(seq_len=10, gpu_memory="80GB", gpus=1, dtype="bfloat16", n=2, learning_rate=1e-5)
    plain, plan = (plan_memory(tiny.saved_model(), trainable_dtype=dtype, **settings) for dtype in (None, "float32"))
    assert plain.findings == plan.findings == [] and plan.traced, plan.assumptions
    for part, factor in dict(frozen_weights=1, trainable_weights=2, gradients=2, optimizer_state=2).items():
        assert plan.parts[part] == factor * plain.parts[part], part
