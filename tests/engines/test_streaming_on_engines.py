"""Streaming under DDP, and its refusal under the engines that place weights themselves."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from helpers import tiny, two_ranks
from helpers.streaming import passes, passes_in_each_step, streamed, streamer_of
from helpers.two_ranks import load_base
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.planning import hardware

pytestmark = pytest.mark.slow


def streamed_and_resident(way):
    def load():
        # DDP gives every rank the first one's weights.
        subject = tiny.model(seed=dist.get_rank()) if way == "unequal" else load_base()
        if way == "other files":
            subject = tiny.AutoModelForCausalLM.from_pretrained("other" if dist.get_rank() else "base")
        if way == "edited" and dist.get_rank() == 0:
            subject.model.layers[1].mlp.up_proj.weight.data[20] += 0.5
        return tiny.with_lora(subject) if way == "lora" else subject

    results = []
    for callback in (streamed(2), FreezeTopN(2)):
        settings = dict(max_steps=10, save_strategy="steps", save_steps=5, eval_strategy="epoch", data=tiny.samples(30))
        run = two_ranks.trainer("ddp", load, callback, **settings, **tiny.checkpointing("default"))
        run.train()
        two_ranks.assert_engine(run, "ddp")
        ignored = getattr(run.model_wrapped, "parameters_to_ignore", ())
        results.append((tiny.weights(run.model), tiny.losses(run, "eval_loss"), ignored and passes(run.model)))
    return results


@pytest.mark.parametrize("way", ["plain", "lora", "unequal", "edited", "other files"])
def test_two_ranks_stream_to_the_resident_result(way):
    tiny.saved_model()
    tiny.model(seed=1).save_pretrained("other")
    for ours, theirs in two_ranks.launch(streamed_and_resident, way):
        tiny.assert_same_weights(ours[0], theirs[0])
        assert ours[1] == theirs[1] and ours[2]


def saved_over_the_source_by_every_rank():
    run = two_ranks.trainer("ddp", load_base, streamed(2))
    run.train()
    moved = []
    Path.replace = lambda path, target, replace=Path.replace: moved.append(path) or replace(path, target)
    run.model.save_pretrained("base")
    assert bool(moved) == (dist.get_rank() == 0)
    return tiny.weights(run.model)


@pytest.mark.skipif(not tiny.V5, reason="on transformers 4 every rank writes")
def test_a_rank_that_does_not_write_leaves_the_files_alone():
    tiny.saved_model()
    trained = two_ranks.launch(saved_over_the_source_by_every_rank, timeout=60)[0]
    tiny.assert_same_weights(load_base(), trained)


def refusal(engine):
    with pytest.raises(FreezeError) as error:
        two_ranks.trainer(engine, load_base, streamed(2)).train()
    return str(error.value)


@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp2"])
def test_an_engine_that_places_weights_is_refused_with_its_own_offload(engine):
    tiny.saved_model()
    assert all("offload" in text and "DDP" in text for text in two_ranks.launch(refusal, engine))


class OwnStepOnOneRank(tiny.Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


def swept_and_resident(way):
    def load():
        subject = load_base() if way == "spaced" else tiny.with_lora(load_base())
        if way == "unused":
            subject.unused = torch.nn.Parameter(torch.ones(3))
        return subject

    options = {"train_every": 2} if way == "spaced" else {}
    settings = dict(gradient_accumulation_steps=4, max_steps=4, data=tiny.samples(28), optim="sgd", learning_rate=0.1)
    settings |= dict(ddp_find_unused_parameters=way == "unused", **tiny.checkpointing("non-reentrant"))
    if way == "one rank" and dist.get_rank():
        settings["kind"] = OwnStepOnOneRank
    if way == "sync each batch":
        settings["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    counts, counting = passes_in_each_step()
    results = []
    for callbacks in ([streamed(0, **options), counting], [FreezeTopN(0, **options)]):
        run = two_ranks.trainer("ddp", load, *callbacks, **copy.deepcopy(settings))
        run.train()
        two_ranks.assert_engine(run, "ddp")
        results.append((tiny.weights(run.model), tiny.losses(run, "grad_norm")))
    return *results, counts


@pytest.mark.parametrize("way", ["lora", "spaced", "unused", "one rank", "sync each batch"])
def test_two_ranks_average_their_gradients_after_the_sweep(way):
    tiny.saved_model()
    first, second = two_ranks.launch(swept_and_resident, way)
    for ours, theirs, _ in (first, second):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    tiny.assert_same_weights(first[0][0], second[0][0])
    assert max(first[2][1:]) <= (1.5 if way == "spaced" else 2)
    assert (max(second[2][1:]) > 2) == (way == "one rank")


def with_gpus_of(capacity):
    hardware.memory_limit = lambda *_, **__: capacity
    freezing = FreezeTopN(1, stream_weights=True, lint=False)
    try:
        run = two_ranks.trainer("ddp", load_base, freezing, **tiny.checkpointing("default"))
        run.train()
    except FreezeError as error:
        return str(error)
    return len(streamer_of(run.model).trained)


def test_trainable_layers_stay_on_several_gpus_and_the_error_names_sharding():
    tiny.saved_model()
    assert two_ranks.launch(with_gpus_of, 500_000) == [0, 0]
    for error in two_ranks.launch(with_gpus_of, 200_000):
        assert "ZeRO or FSDP" in error and "hf-freeze plan MODEL --seq_len LENGTH --gpus 2" in error
