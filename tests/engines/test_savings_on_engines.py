"""16-bit storage, slim checkpoints and the cache on real engines."""

from pathlib import Path

import pytest
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from helpers import tiny, two_ranks
from helpers.folders import new_bytes, trainable_bytes
from helpers.models import from_bf16, narrow_share
from helpers.two_ranks import broken_and_unbroken, load_base, observe
from hf_freeze import FreezeTopN, verify_checkpoint

pytestmark = pytest.mark.slow


def narrowed_under(engine):
    shares = []
    watch = tiny.on("step_end", lambda model, **_: shares.append(narrow_share(model)))
    reference = observe(engine, lambda: tiny.by_hand(load_base(), *tiny.llama_prefix()), bf16=True)
    return reference, observe(engine, load_base, FreezeTopN(2), watch, bf16=True, save_strategy="steps"), shares


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_16_bits_on_two_ranks(engine):
    from_bf16().save_pretrained("base")
    reference, run, shares = two_ranks.launch(narrowed_under, engine)[0]
    assert min(shares) > 0.9 and run["losses"] == reference["losses"]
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
