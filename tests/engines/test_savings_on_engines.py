"""16-bit storage, slim checkpoints and the cache on real engines."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from helpers import tiny, two_ranks
from helpers.batches import ragged
from helpers.folders import new_bytes, trainable_bytes
from helpers.models import from_bf16, narrow_share, untied, with_masters
from helpers.two_ranks import SHARDED, broken_and_unbroken, load_base, observe
from hf_freeze import FreezeTopN, verify_checkpoint
from hf_freeze.engines.tensors import local_part

pytestmark = pytest.mark.slow


def narrowed_under(engine):
    shares = []
    watch = tiny.on("step_end", lambda model, **_: shares.append(narrow_share(model)))
    reference = observe(engine, lambda: tiny.by_hand(load_base(), *tiny.llama_prefix()), bf16=True)
    return reference, observe(engine, load_base, FreezeTopN(2), watch, bf16=True, save_strategy="steps"), shares


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.smoke
def test_16_bits_on_two_ranks(engine):
    from_bf16().save_pretrained("base")
    reference, run, shares = two_ranks.launch(narrowed_under, engine)[0]
    stands_aside = engine == "fsdp2" and torch.__version__ < "2.8"
    assert (max(shares) == 0 if stands_aside else min(shares) > 0.9) and run["losses"] == reference["losses"]
    tiny.assert_same_weights(
        AutoModelForCausalLM.from_pretrained("out/checkpoint-3", dtype="auto"), reference["weights"]
    )


def slim_under(engine):
    import deepspeed

    gathered, original = [], deepspeed.zero.GatheredParameters.__enter__

    def counting(self):
        frozen = [weight for weight in getattr(self, "params", ()) if not weight.requires_grad]
        if (
            frozen
            and Path("unbroken/checkpoint-4").exists()
            and not Path("unbroken/checkpoint-4/rng_state_1.pth").exists()
        ):
            gathered.append(len(frozen))
        return original(self)

    deepspeed.zero.GatheredParameters.__enter__ = counting
    return *broken_and_unbroken(engine, {}, slim_checkpoints=True), gathered


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3"])
@pytest.mark.smoke
def test_slim_on_two_ranks(engine):
    tiny.saved_model(vocab_size=2000, tie_word_embeddings=True)
    unbroken, resumed, gathered = two_ranks.launch(slim_under, engine)[0]
    tiny.assert_same_weights(resumed["weights"], unbroken["weights"])
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-4"), unbroken["weights"])
    trainable = trainable_bytes(tiny.by_hand(load_base(), *tiny.llama_prefix()))
    assert new_bytes("out/checkpoint-4", "out/checkpoint-2") == pytest.approx(trainable, rel=0.05)
    assert verify_checkpoint("out").findings == [] and not gathered
    if engine != "ddp":
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        assert new_bytes("out/checkpoint-4", "base", "*model_states.pt") < 2 * trainable
        assert "slim checkpoint" in tiny.command(program=["out/checkpoint-4/zero_to_fp32.py"]).stderr
        with pytest.raises(ValueError, match="latest"):
            get_fp32_state_dict_from_zero_checkpoint("out/checkpoint-4")


def cached_under(engine):
    settings = dict(
        data=tiny.samples(8), max_steps=8, learning_rate=1e-3, eval_strategy="epoch", **tiny.checkpointing("default")
    )
    reference = observe(engine, load_base, FreezeTopN(2), **settings)
    # Each rank has a disk of its own, so after a shuffle one may hit where the other misses.
    return reference, [
        observe(engine, load_base, FreezeTopN(2, cache_dir=folder), **settings)
        for folder in ("cache", f"own{dist.get_rank()}")
    ]


@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp2", "fsdp1"])
def test_ranks_agree_on_skipping(engine):
    tiny.saved_model()
    reference, runs = two_ranks.launch(cached_under, engine)[0]
    for run in runs:
        tiny.assert_same_weights(run["weights"], reference["weights"], 1e-5)
    assert int(runs[0]["printed"].partition("was skipped in ")[2].split()[0]) >= 6


def packed_and_edited_under(engine):
    def edit(model, **_):
        with torch.no_grad():
            local_part(next(w for name, w in model.named_parameters() if "layers.1" in name)).mul_(1 + dist.get_rank())

    data = [{"input_ids": sample["input_ids"].tolist()} for sample in ragged()]
    settings = dict(data=data, collator=DataCollatorWithFlattening(), max_steps=10, learning_rate=1e-3)
    callbacks = (FreezeTopN(2, verify=False, cache_dir=folder) for folder in (None, "cache"))
    return [observe(engine, load_base, callback, tiny.on("step_end", edit, 8), **settings) for callback in callbacks]


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_ranks_probe_packed_batches_and_notice_an_edit_together(engine):
    tiny.saved_model()
    reference, run = two_ranks.launch(packed_and_edited_under, engine)[0]
    tiny.assert_same_weights(run["weights"], reference["weights"], 1e-5)
    assert "was skipped in 3 " in run["printed"]


def with_masters_under(engine):
    def load():
        return AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16)

    def trained_twice(load, *callbacks, resume=None, **changes):
        run = two_ranks.trainer(engine, load, *callbacks, bf16=True, learning_rate=1e-5, **changes)
        run.train(resume)
        run.save_model()
        first = two_ranks.whole_weights(run)
        if engine == "ddp" and not resume:
            run.args.save_strategy = "no"
            run.train()  # in the DDP wrapper of the first call
        two_ranks.assert_engine(run, engine)
        return first, two_ranks.whole_weights(run)

    settings = dict(save_strategy="steps", save_steps=2)
    callback = FreezeTopN(2, trainable_dtype="float32")
    return [
        trained_twice(lambda: with_masters(load()), folder="plain"),
        trained_twice(load, callback, **settings),
        trained_twice(load, callback, resume="out/checkpoint-2", folder="again", **settings),
    ]


@pytest.mark.parametrize("engine", ["ddp", "zero2", "fsdp2"])
def test_masters_on_two_ranks(engine):
    tiny.saved_model()
    for reference, run, resumed in two_ranks.launch(with_masters_under, engine):
        tiny.assert_same_weights(run[0], reference[0])
        tiny.assert_same_weights(run[1], reference[1])
        tiny.assert_same_weights(resumed[0], reference[0])
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    tiny.assert_same_weights(*(AutoModelForCausalLM.from_pretrained(out, dtype="auto") for out in ("out", "plain")))


def untied_under(engine):
    reference = observe(
        engine, lambda: tiny.by_hand(AutoModelForCausalLM.from_pretrained("untied"), *tiny.llama_prefix())
    )
    changes = SHARDED if engine == "fsdp1" else {}
    return (
        reference,
        *broken_and_unbroken(engine, changes, untie_head=True),
        observe(engine, load_base, FreezeTopN(2, untie_head=True)),
    )


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp2", "fsdp1"])
def test_an_untied_head_on_two_ranks(engine):
    untied(AutoModelForCausalLM.from_pretrained(tiny.saved_model(tie_word_embeddings=True))).save_pretrained("untied")
    reference, unbroken, resumed, run = two_ranks.launch(untied_under, engine)[0]
    tiny.assert_same_weights(run["weights"], reference["weights"], 1e-5)
    tiny.assert_same_weights(resumed["weights"], unbroken["weights"])
    if engine != "fsdp1":
        tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-4"), unbroken["weights"])
