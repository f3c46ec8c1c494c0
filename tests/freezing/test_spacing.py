"""train_every, beside hand-frozen twins."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer

from helpers import streaming, tiny
from helpers.models import DEEP, from_bf16, narrow_share, spaced_by_hand
from hf_freeze import FreezeError, FreezeTopN, FreezeTrainingArguments, freeze, plan_memory, verify_checkpoint
from hf_freeze.config.flags import options_from, take_flags
from hf_freeze.freezing.spacing import spacings

SAVING = dict(max_steps=4, save_strategy="steps", save_steps=2)


def meta(kind="llama", **changes):
    with torch.device("meta"):
        return tiny.model(kind, **changes)


def trained_layers(subject):
    return [index for index, layer in enumerate(subject.model.layers) if layer.mlp.up_proj.weight.requires_grad]


def test_the_last_layer_and_every_kth_before_it_train():
    chance = random.Random(0)
    for _ in range(25):
        depth = chance.randint(2, 14)
        n, k = chance.randrange(depth), chance.randint(1, depth + 1)
        subject = meta(num_hidden_layers=depth)
        result = freeze(subject, n, train_every=k)
        expected = [index for index in range(n, depth) if (depth - 1 - index) % k == 0]
        assert trained_layers(subject) == expected and set(result.layers) == set(range(depth)) - set(expected)
        assert subject.model.embed_tokens.weight.requires_grad == (n == 0 and k == 1)


@pytest.mark.smoke
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("mode", ["off", "reentrant", "non-reentrant"])
def test_the_run_is_its_twins_and_only_what_backward_crosses_is_recomputed(mode, lora, capsys):
    def build():
        return tiny.with_lora(tiny.model(**DEEP)) if lora else tiny.model(**DEEP)

    subject, calls = build(), [0] * 8
    for index, layer in enumerate(subject.get_decoder().layers):
        layer.mlp.register_forward_pre_hook(lambda *_, index=index: calls.__setitem__(index, calls[index] + 1))
    run = tiny.train(subject, FreezeTopN(2, train_every=2), **tiny.checkpointing(mode))
    tiny.assert_same_run(run, tiny.train(spaced_by_hand(build())))
    assert calls == [3] * 3 + [3 if mode == "off" else 6] * 5
    report = capsys.readouterr().err
    for part in ("layers 0-2 of 8", "trainable layers: 3, 5, 7", "crosses 2 frozen layers", "stopped at layer 3"):
        assert part in report


def test_with_no_prefix_the_embeddings_still_freeze(capsys):
    run = tiny.train(tiny.model(), FreezeTopN(0, train_every=3), **tiny.checkpointing("reentrant"))
    tiny.assert_same_run(run, tiny.train(tiny.by_hand(tiny.model(), "embed_tokens", "layers.1", "layers.2")))
    assert "froze 2 layers of 4" in capsys.readouterr().err


def test_16_bit_storage_slim_checkpoints_and_resume():
    def run_in(folder, **changes):
        held = tiny.on("step_end", lambda model, **_: shares.append(narrow_share(model)))
        freezing = FreezeTopN(2, train_every=2, slim_checkpoints=True)
        return tiny.train(from_bf16(**DEEP), freezing, held, bf16=True, folder=folder, **SAVING, **changes)

    shares, twin = [], tiny.train(spaced_by_hand(from_bf16(**DEEP)), bf16=True, max_steps=4)
    tiny.assert_same_run(run_in("out"), twin)
    tiny.assert_same_weights(run_in("resumed", resume="out/checkpoint-2").model, twin.model)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-4"), twin.model)
    assert min(shares) > 0.9 and verify_checkpoint("out").findings == []
    assert {path.stat().st_nlink for path in Path("out").glob("*/model-frozen*")} == {3}


def test_the_cache_serves_every_layer_before_the_first_that_trains():
    subject, calls = tiny.model(**DEEP), []
    subject.model.layers[2].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    settings = dict(max_steps=24, learning_rate=1e-3)
    run = tiny.train(subject, FreezeTopN(2, train_every=2, cache_dir="cache"), **settings)
    tiny.assert_same_run(run, tiny.train(spaced_by_hand(tiny.model(**DEEP)), **settings), 1e-5)
    assert len(calls) < 14


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant"])
def test_the_layers_between_stream_in_both_directions(mode, monkeypatch, capsys):
    load, link = streaming.loader(**DEEP), streaming.slow_link(monkeypatch, delay=0.001)
    run = streaming.train(load(), streaming.streamed(2, train_every=2), **tiny.checkpointing(mode))
    streaming.assert_identical(run, streaming.train(spaced_by_hand(load())))
    assert "0-2 streamed; 4, 6 streamed in both directions" in capsys.readouterr().err
    assert link.most_alive == 2 * streaming.streamer_of(run.model).cost.timed_layer_bytes


@pytest.mark.parametrize(
    ("kind", "changes", "k", "line"),
    [
        ("gemma2", {}, 2, "one kind of layer only (full_attention), and none of: sliding_attention; train_every=3"),
        ("jamba", {"num_experts": 1}, 4, "JambaMambaMixer; train_every=5"),
        ("gemma2", {}, 3, None),
        ("llama", {}, 2, None),
    ],
)
def test_the_report_says_when_one_kind_of_layer_is_picked(kind, changes, k, line, capsys):
    freeze(meta(kind, num_hidden_layers=12, **changes), 2, train_every=k)
    report = capsys.readouterr().err
    assert line in report if line else "one kind" not in report


def test_a_short_tail_is_pointed_to_a_spacing_that_trains_as_much(capsys):
    freeze(meta(num_hidden_layers=30), 22)
    assert "train_every" not in capsys.readouterr().err
    tail = freeze(meta(num_hidden_layers=30), 26)
    assert "FreezeTopN(5, train_every=8) trains as many" in capsys.readouterr().err
    assert freeze(meta(num_hidden_layers=30), 5, train_every=8).trainable_parameters == tail.trainable_parameters


@pytest.mark.parametrize("depth", [8, 28, 32, 80])
def test_the_report_advises_only_spacings_that_the_planner_would(depth, capsys):
    for count in range(2, depth // 4 + 1):
        freeze(meta(num_hidden_layers=depth), -count)
        n, k = map(int, re.search(r"FreezeTopN\((\d+), train_every=(\d+)\)", capsys.readouterr().err).groups())
        no_larger = [(first, step) for first, step in spacings(depth) if len(range(first, depth, step)) <= count]
        assert (n, k) == no_larger[0]


def test_the_flag_works_alone_and_in_both_parsers():
    assert options_from(take_flags(["--freeze_train_every", "Auto"])[0])[0].train_every == "auto"
    words = f"--output_dir out --freeze_train_every 2 --max_steps 1 --report_to none --use_cpu {not tiny.GPU}"
    (arguments,) = HfArgumentParser(FreezeTrainingArguments).parse_args_into_dataclasses(words.split())
    run = Trainer(tiny.model(), arguments, train_dataset=tiny.samples())
    run.train()
    assert arguments.freeze_train_every == 2 and trained_layers(run.model) == [1, 3]


@pytest.mark.parametrize("bad", [0, -2, 1.5, True, "often", None, "auto"])
def test_a_bad_spacing_is_refused(bad):
    with pytest.raises(FreezeError, match="train_every.*'auto'"):
        freeze(meta(), 1, train_every=bad)


@pytest.mark.parametrize(
    ("n", "train_every", "chosen", "layers"),
    [(1, "auto", (1, 3), [1, 4, 7]), ("auto", 2, (4, 2), [5, 7]), ("auto", "auto", (2, 3), [4, 7])],
)
def test_auto_takes_the_least_that_fits_and_a_resume_keeps_it(n, train_every, chosen, layers):
    folder = tiny.saved_model(**DEEP, hidden_size=128, intermediate_size=256, use_cache=False)
    shape = dict(seq_len=10, per_device_train_batch_size=2, use_cpu=not tiny.GPU)
    needed = plan_memory(folder, n=chosen[0], train_every=chosen[1], gpu_memory="9GB", **shape).total
    limit = int(needed / (0.9 if tiny.GPU else 0.95)) + 10  # "auto" leaves more of a GPU free
    plan = plan_memory(folder, n=n, train_every=train_every, gpu_memory=limit, **shape)
    assert (plan.n, plan.train_every) == chosen and plan.fits

    def run_with(memory, **changes):
        freezing = FreezeTopN(n, train_every=train_every, gpu_memory=memory, lint=False)
        return tiny.train(AutoModelForCausalLM.from_pretrained(folder), freezing, **SAVING, **changes).model

    first = run_with(limit)
    assert trained_layers(first) == layers and first.num_parameters(only_trainable=True) == plan.trainable_parameters
    assert json.loads(Path("out/checkpoint-2/hf_freeze.json").read_text())["train_every"] == chosen[1]
    tiny.assert_same_weights(run_with("80GB", resume="out/checkpoint-2", folder="resumed"), first)


def test_a_resume_with_another_spacing_names_the_recorded_one():
    tiny.train(tiny.model(**DEEP), FreezeTopN(2, train_every=2), **SAVING)
    with pytest.raises(FreezeError, match="was 3, and train_every 2"):
        tiny.train(tiny.model(**DEEP), FreezeTopN(5), resume="out/checkpoint-2", **SAVING)
