"""Held in 16 bits, written once, computed once: each with no change in the result."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

import lookalikes
import tiny
import two_ranks
from hf_freeze import FreezeTopN, freeze, verify_checkpoint
from test_architectures import llava, with_images
from test_engines import broken_and_unbroken, load_base, observe
from test_verify import flip_a_bit

SAVING = dict(max_steps=6, save_strategy="steps", save_steps=2)


def from_bf16(kind="llama", **changes):
    """As a Hub model is when loaded in fp32."""
    subject = tiny.model(kind, **changes)
    for weight in subject.parameters():
        weight.data = weight.data.bfloat16().float()
    return subject


def narrow_share(subject):
    frozen = [getattr(weight, "_local_tensor", weight) for weight in subject.parameters() if not weight.requires_grad]
    return sum(weight.numel() for weight in frozen if weight.element_size() == 2) / sum(map(torch.numel, frozen))


@pytest.mark.parametrize(
    ("kind", "prefixes"),
    [*((kind, tiny.llama_prefix()) for kind in ("llama", "mixtral", "gemma2")), ("gpt2", ("wte", "wpe", "h.0", "h.1"))],
)
def test_frozen_matrices_are_held_in_16_bits_with_the_same_result(kind, prefixes):
    reference = tiny.train(tiny.by_hand(from_bf16(kind), *prefixes), bf16=True, **SAVING, folder="plain")
    shares = []
    watch = tiny.on("step_end", lambda model, **_: shares.append(narrow_share(model)))
    run = tiny.train(from_bf16(kind), FreezeTopN(2), watch, bf16=True, **SAVING)
    assert min(shares) > 0.9 and narrow_share(run.model) == 0
    tiny.assert_same_run(run, reference)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6", dtype="auto"), reference.model)
    resumed = tiny.train(from_bf16(kind), FreezeTopN(2), resume="out/checkpoint-2", bf16=True, **SAVING, folder="again")
    tiny.assert_same_weights(resumed.model, reference.model)


def t5():
    sizes = dict(d_model=32, d_ff=48, d_kv=8, num_layers=4, num_decoder_layers=4, num_heads=4, decoder_start_token_id=0)
    return transformers.AutoModelForSeq2SeqLM.from_config(tiny.config("t5", **sizes))


def deberta():
    config = tiny.config("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"])
    return transformers.AutoModelForMaskedLM.from_config(config)


@pytest.mark.parametrize("build", [t5, deberta, lambda: tiny.model("mamba")])
def test_a_model_that_reads_a_parts_weight_computes_the_same_with_or_without_autocast(build):
    def run_with(*callbacks):
        torch.manual_seed(0)
        subject, outputs = build().bfloat16().float(), []
        ids = tiny.samples(1)[0]["input_ids"][None]
        if not callbacks:
            freeze(subject, 2)
        look = tiny.on("step_end", lambda model, **_: outputs.append(type(model).forward(model, ids, labels=ids).loss))
        return tiny.train(subject, *callbacks, look, bf16=True), outputs

    (run, outputs), (reference, expected) = run_with(FreezeTopN(2)), run_with()
    tiny.assert_same_run(run, reference)
    assert outputs == expected


def test_weights_that_16_bits_would_change_are_left_alone(capsys):
    reference = tiny.train(tiny.by_hand(tiny.model(), *tiny.llama_prefix()), bf16=True)
    tiny.assert_same_run(tiny.train(tiny.model(), FreezeTopN(2), bf16=True), reference)
    assert "15 frozen matrices stay in fp32" in capsys.readouterr().err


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


def new_bytes(folder, earlier, pattern="*.safetensors"):
    old = {path.stat().st_ino for path in Path(earlier).rglob("*")}
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern) if path.stat().st_ino not in old)


def trainable_bytes(subject):
    return sum(weight.nbytes for weight in subject.parameters() if weight.requires_grad)


@pytest.mark.parametrize(("kind", "tied"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_a_slim_checkpoint_adds_only_what_trains_and_stands_alone(kind, tied):
    def build():
        return tiny.model(kind, tie_word_embeddings=tied)

    run = tiny.train(build(), FreezeTopN(2, slim_checkpoints=True), **SAVING)
    assert new_bytes("out/checkpoint-6", "out/checkpoint-4") == pytest.approx(trainable_bytes(run.model), rel=0.05)
    assert verify_checkpoint("out").findings == []
    resumed = tiny.train(
        build(), FreezeTopN(2, slim_checkpoints=True), resume="out/checkpoint-2", folder="again", **SAVING
    )
    tiny.assert_same_weights(resumed.model, run.model)
    assert new_bytes("again/checkpoint-4", "out/checkpoint-2") == pytest.approx(trainable_bytes(run.model), rel=0.05)
    shutil.copytree("out/checkpoint-6", "copy")
    shutil.rmtree("out")
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("copy"), run.model)


def test_slim_with_rotation_the_best_model_and_no_links(monkeypatch):
    def refuse(*_):
        raise OSError("no links on this disk")

    monkeypatch.setattr(os, "link", refuse)
    settings = dict(eval_data=tiny.samples(4), eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
    settings |= dict(metric_for_best_model="loss", greater_is_better=True, save_total_limit=1, **SAVING)
    reference = tiny.train(tiny.by_hand(tiny.model(), *tiny.llama_prefix()), folder="plain", **settings)
    tiny.assert_same_run(tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=True), **settings), reference)
    assert verify_checkpoint("out").verdict == "ok"


def test_a_damaged_shared_shard_is_written_afresh_and_nothing_writes_through_a_link():
    def damage(**_):
        flip_a_bit(next(Path("out/checkpoint-2").glob("model-frozen*")), "model.embed_tokens.weight")

    tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=True), tiny.on("save", damage, step=2), **SAVING)
    assert list(verify_checkpoint("out").checkpoints.values()) == ["corrupt", "ok", "ok"]
    tiny.model(seed=3).save_pretrained("out/checkpoint-6", max_shard_size="90KB")
    tiny.train(tiny.model(seed=4), FreezeTopN(2, slim_checkpoints=True), **{**SAVING, "save_steps": 6})
    assert verify_checkpoint("out/checkpoint-4").findings == []


def test_a_weight_that_the_user_froze_and_updates_is_saved_as_it_is():
    subject = tiny.by_hand(tiny.model(), "model.norm")
    average = tiny.on("step_end", lambda model, **_: model.model.norm.weight.data.add_(0.1), step=3)
    with tiny.warned() as warnings:
        tiny.train(subject, FreezeTopN(2, slim_checkpoints=True), average, **SAVING)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6"), subject)
    assert len(warnings) == 1 and "Check that this is meant" in warnings[0]


def test_what_cannot_be_slimmed_is_saved_in_full_and_says_so():
    with tiny.warned() as warnings:
        tiny.train(tiny.with_lora(tiny.model()), FreezeTopN(2, slim_checkpoints=True), **SAVING)
    assert "saved in full" in warnings[0] and verify_checkpoint("out").verdict == "ok"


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


def ragged(count=8, seed=0):
    rows = [sample["input_ids"][: 5 + index % 6] for index, sample in enumerate(tiny.samples(count, seed=seed))]
    return [{"input_ids": row} for row in rows]


def padding(side="right", score_padding=False):
    def collate(batch):
        ids = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in batch], True, padding_side=side)
        return {
            "input_ids": ids,
            "attention_mask": (ids != 0).long(),
            "labels": ids if score_padding else ids.masked_fill(ids == 0, -100),
        }

    return collate


EPOCHS = dict(max_steps=12, learning_rate=1e-3, data=ragged(), collator=padding(), kv_cache=True)


def counted(subject, *callbacks, **changes):
    """The run, and how many batches really went through the first layer."""
    calls = []
    first = next(
        module
        for name, module in subject.named_modules()
        if name.endswith(("layers.0", "h.0")) and "vision" not in name
    )
    first.register_forward_hook(lambda *_: calls.append(1))
    return tiny.train(subject, *callbacks, **{**EPOCHS, **changes}), len(calls)


def cached(n=2, **options):
    return FreezeTopN(n, cache_dir="cache", **options)


@pytest.mark.parametrize("kind", ["qwen2", "mixtral", "gemma2"])
@pytest.mark.parametrize("mode", ["off", "default"])
def test_later_epochs_and_evaluations_skip_the_prefix(kind, mode):
    settings = dict(eval_data=ragged(4, seed=1), eval_strategy="epoch", **tiny.checkpointing(mode))
    reference, all_batches = counted(tiny.model(kind), FreezeTopN(2), **settings)
    run, batches = counted(tiny.model(kind), cached(), **settings)
    # One epoch and one evaluation fill the cache, and the first three hits are checked.
    assert (all_batches, batches) == (15, 8)
    tiny.assert_same_run(run, reference, 1e-5)
    assert tiny.losses(run, "eval_loss") == pytest.approx(tiny.losses(reference, "eval_loss"), abs=1e-5)


@pytest.mark.parametrize("collator", [padding("left"), padding(score_padding=True)])
def test_padding_that_the_loss_reads_is_part_of_the_key(collator):
    reference, _ = counted(tiny.model(), FreezeTopN(2), collator=collator, max_steps=32)
    run, batches = counted(tiny.model(), cached(), collator=collator, max_steps=32)
    tiny.assert_same_run(run, reference, 1e-5)
    assert batches < 32


@pytest.mark.parametrize(
    ("head", "targets"),
    [("QuestionAnswering", dict(start_positions=1, end_positions=2)), ("SequenceClassification", dict(labels=1))],
)
def test_a_head_that_reads_padding_gets_the_real_values(head, targets):
    def build():
        torch.manual_seed(0)
        return getattr(transformers, f"AutoModelFor{head}").from_config(tiny.config(pad_token_id=2))

    masks = [(torch.arange(10) < 4 + index % 3).long() for index in range(8)]
    data = [
        dict(input_ids=s["input_ids"] * m, attention_mask=m, **targets)
        for s, m in zip(tiny.samples(8), masks, strict=True)
    ]
    reference, _ = counted(build(), FreezeTopN(2), data=data, collator=None)
    run, batches = counted(build(), cached(), data=data, collator=None)
    tiny.assert_same_run(run, reference, 1e-5)
    assert batches == 7


def test_a_layer_that_is_thawed_in_mid_run_learns_in_fp32_and_uncached():
    def thaw(model, optimizer, **_):
        optimizer.param_groups[0]["params"] += model.model.layers[1].requires_grad_(True).parameters()

    plain = tiny.by_hand(from_bf16(), *tiny.llama_prefix())
    settings = dict(bf16=True, **PLAIN)
    reference, _ = counted(plain, tiny.on("step_end", thaw, 9), **settings)
    with tiny.warned() as warnings:
        run, _ = counted(from_bf16(), cached(), tiny.on("step_end", thaw, 9), **settings)
    tiny.assert_same_run(run, reference, 1e-5)
    assert len(warnings) == 1 and "has been thawed" in warnings[0]


def test_a_later_run_hits_and_a_changed_model_or_sample_misses():
    counted(tiny.model(), cached())
    assert counted(tiny.model(), cached(), learning_rate=5e-3, seed=7, per_device_train_batch_size=4)[1] == 4
    changed = tiny.model()
    changed.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1e-3
    for subject, options, changes in [
        (changed, {}, {}),
        (tiny.model(rms_norm_eps=1e-3), {}, {}),
        (tiny.model(), {"n": 3}, {}),
        (tiny.model(), {}, {"bf16": True}),
        (tiny.model(), {}, {"data": ragged(seed=3)}),
    ]:
        assert counted(subject, cached(**options), **changes)[1] == 7


def with_context_mixed_in():
    subject = tiny.model()
    subject.model.layers[0].mlp.register_forward_hook(lambda _m, _i, output: output + 50 * output.mean(0))
    return subject


PLAIN = dict(data=tiny.samples(8), collator=None)


@pytest.mark.parametrize(
    ("build", "options", "changes", "reason"),
    [
        (lambda: tiny.model(attention_dropout=0.1), {}, {}, "is random"),
        (lambda: tiny.model("gpt2", embd_pdrop=0.1), {}, {}, "is random"),
        (tiny.model, {}, {"neftune_noise_alpha": 5}, "is random"),
        (lambda: tiny.model("mixtral", router_jitter_noise=0.1), {}, {}, "is random"),
        (lambda: tiny.model("mixtral", output_router_logits=True), {}, {}, "output_router_logits"),
        (lambda: tiny.model(num_kv_shared_layers=1, use_cache=False), {}, {}, "reuse the keys"),
        (tiny.model, {"keep": "embed_tokens"}, {}, "trains upstream"),
        (llava, {}, {**PLAIN, "data": with_images()}, "given embeddings"),
        (lookalikes.chatglm, {}, PLAIN, "not laid out"),
        (with_context_mixed_in, {}, PLAIN, "differed from a fresh one"),
    ],
)
def test_an_impure_prefix_switches_the_cache_off_with_the_reason(build, options, changes, reason):
    reference, _ = counted(build(), FreezeTopN(2, **options), **changes)
    with tiny.warned() as warnings:
        run, _ = counted(build(), cached(**options), **changes)
    assert len(warnings) == 1 and reason in warnings[0]
    tiny.assert_same_run(run, reference)


def test_damage_a_cap_and_a_failing_disk_mean_recomputing():
    reference, _ = counted(tiny.model(), FreezeTopN(2))
    counted(tiny.model(), cached())
    entries = sorted(path for path in Path("cache").rglob("*") if path.is_file())
    os.truncate(entries[0], 7)
    entries[1].write_bytes(entries[1].read_bytes()[:-1] + b"\x7f")
    entries[2].write_bytes(entries[3].read_bytes())
    tiny.assert_same_run(counted(tiny.model(), cached())[0], reference, 1e-5)

    shutil.rmtree("cache")
    with tiny.warned() as warnings:
        tiny.assert_same_run(counted(tiny.model(), cached(cache_size=3000))[0], reference, 1e-5)
    assert "reached its cap" in warnings[0]
    assert 0 < sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file()) <= 3000

    shutil.rmtree("cache")
    take_away = tiny.on("step_end", lambda **_: shutil.rmtree("cache"), step=1)
    with tiny.warned() as warnings:
        tiny.assert_same_run(counted(tiny.model(), cached(), take_away)[0], reference, 1e-5)
    assert "a write failed" in warnings[0]


def test_generation_during_training_is_unaffected():
    def generations(callback):
        made = []
        prompt = ragged()[0]["input_ids"][None]
        counted(
            tiny.model(),
            callback,
            tiny.on("epoch_end", lambda model, **_: made.append(model.generate(prompt, max_new_tokens=4).tolist())),
        )
        return made

    assert generations(cached()) == generations(FreezeTopN(2))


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
