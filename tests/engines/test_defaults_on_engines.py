"""On real engines: small updates to bf16 weights add up, tokens are learnt, and the ranks agree."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from helpers import tiny, two_ranks
from helpers.data_sources import Stream
from helpers.two_ranks import observe
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint

pytestmark = pytest.mark.slow
END = tiny.VOCAB - 1


def load(dtype="auto"):
    return AutoModelForCausalLM.from_pretrained("base", dtype=dtype)


def rounding_under(engine):
    settings = dict(learning_rate=1e-5, max_steps=24, weight_decay=0.0, seed=42 + dist.get_rank(), data_seed=0)
    saving = dict(save_strategy="steps", save_steps=16, **two_ranks.SHARDED if engine == "fsdp1" else {})
    in_fp32 = observe(engine, lambda: load(torch.float32), FreezeTopN(2), **settings)
    unbroken = observe(engine, load, FreezeTopN(2), **settings, **saving)
    resumed = observe(engine, load, FreezeTopN(2), resume="out/checkpoint-16", **settings, **saving)
    return in_fp32["weights"], unbroken["weights"], resumed["weights"]


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
def test_bf16_moves_as_far_as_fp32_on_both_ranks_alike_and_resumes_exactly(engine):
    tiny.model().bfloat16().save_pretrained("base")
    (in_fp32, unbroken, resumed), (_, on_other_rank, _) = two_ranks.launch(rounding_under, engine)
    tiny.assert_same_weights(on_other_rank, unbroken)
    tiny.assert_same_weights(resumed, unbroken)
    start = tiny.weights(load(torch.float32))
    moved, wanted = (torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in (unbroken, in_fp32))
    assert (moved @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.06)


def adafactor_on_shards():
    with pytest.raises(FreezeError) as error:
        observe("fsdp2", load, FreezeTopN(2), optim="adafactor")
    return str(error.value)


def test_an_optimizer_that_needs_whole_weights_is_told_how_to_get_masters():
    tiny.model().bfloat16().save_pretrained("base")
    assert all("Pass --bf16" in error for error in two_ranks.launch(adafactor_on_shards))


def save_base_with_twins():
    subject = tiny.model(tie_word_embeddings=True)
    subject.lm_head.weight.data[END] = subject.lm_head.weight.data[END - 1]
    subject.save_pretrained("base")


def ending_turns(count=32):
    data = tiny.samples(count)
    for sample in data:
        sample["input_ids"][-1] = END
    return data


def tokens_under(engine):
    asked = observe(engine, load, FreezeTopN(2, untie_head=True), data=ending_turns())
    saving = dict(
        save_strategy="steps", save_steps=2, data=ending_turns(), **two_ranks.SHARDED if engine == "fsdp1" else {}
    )
    by_default = observe(engine, load, FreezeTopN(2), **saving)
    resumed = observe(engine, load, FreezeTopN(2), resume="out/checkpoint-2", **saving)
    return asked["weights"], by_default["weights"], resumed["weights"]


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp1", "fsdp2"])
def test_a_reserved_token_gets_a_head_that_trains(engine):
    save_base_with_twins()
    for asked, by_default, resumed in two_ranks.launch(tokens_under, engine):
        tiny.assert_same_weights(by_default, asked)
        tiny.assert_same_weights(resumed, asked)
    assert verify_checkpoint("out").verdict != "corrupt"


def token_on_the_second_rank_alone():
    # Trainer deals each four samples out in pairs.
    data = [sample if index % 4 > 1 else tiny.samples()[0] for index, sample in enumerate(ending_turns())]
    run = two_ranks.trainer("ddp", load, FreezeTopN(2))
    run.train_dataset = Stream(data)
    with pytest.raises(FreezeError) as error:
        run.train()
    return str(error.value)


def test_a_token_that_one_rank_meets_stops_both():
    save_base_with_twins()
    assert all("twin-tokens" in error for error in two_ranks.launch(token_on_the_second_rank_alone))
