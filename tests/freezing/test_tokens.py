"""The freeze keeps no token from being learnt, and a run without such tokens pays nothing."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from helpers import tiny
from helpers.alarms import alarms, codes_in, told
from helpers.data_sources import Stream, as_table
from helpers.models import from_bf16, untied
from helpers.streaming import streamed
from hf_freeze import FreezeTopN, LintConfig, freeze, verify_checkpoint
from hf_freeze.cli import main

END, NEW = tiny.VOCAB - 1, tiny.VOCAB
LAYERS = ("layers.0", "layers.1")


def with_twins(kind="llama", is_tied=True, spread=2e-4, build=tiny.model):
    """A model whose last two tokens have almost the same row in the head."""
    subject = build(kind, tie_word_embeddings=is_tied)
    rows = subject.lm_head.weight.data
    rows[END] = rows[END - 1] + spread * torch.randn(32, generator=torch.Generator().manual_seed(0))
    return subject


def resized(is_tied=False):
    subject = AutoModelForCausalLM.from_pretrained(tiny.saved_model(tie_word_embeddings=is_tied))
    torch.manual_seed(0)
    subject.resize_token_embeddings(tiny.VOCAB + 2)
    return subject


def with_token(token, column=-1, is_scored=True, count=16):
    data = tiny.samples(count)
    for sample in data:
        sample["input_ids"][column] = token
        sample["labels"] = sample["input_ids"].masked_fill(sample["input_ids"] == token, token if is_scored else -100)
    return data


def quiet_run(subject, *callbacks, **changes):
    with tiny.warned() as warnings:
        run = tiny.train(subject, *callbacks, **changes)
    assert not warnings
    return run


@pytest.mark.parametrize("source", [list, as_table, lambda rows: torch.utils.data.Subset(as_table(rows), range(16))])
def test_a_tied_head_gets_a_copy_for_a_reserved_token_and_backward_still_stops(source, capsys):
    data = source(with_token(END))
    reference = tiny.train(tiny.by_hand(untied(with_twins()), *tiny.llama_prefix()), data=data)
    run = quiet_run(with_twins(), FreezeTopN(2), data=data)
    tiny.assert_same_run(run, reference)
    printed = capsys.readouterr().err
    assert f"yet to learn ({END})" in printed and "backward stopped at layer 2" in printed
    run.save_model()
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out"), reference.model)


def test_a_turn_may_end_in_the_token_that_also_pads():
    subject = with_twins()
    subject.config.pad_token_id = END
    assert not quiet_run(subject, FreezeTopN(2), data=with_token(END)).model.config.tie_word_embeddings


def test_the_model_then_says_the_token_and_not_its_twin():
    def margin(*callbacks):
        data = with_token(END)
        subject = tiny.train(with_twins(spread=0), FreezeTopN(2), *callbacks, data=data, max_steps=20).model
        logits = subject(data[0]["input_ids"][None, :-1].to(tiny.DEVICE)).logits[0, -1]
        return (logits[END] - logits[END - 1]).item()

    assert margin() > 1 and margin(LintConfig(ignore=["twin-tokens"])) == pytest.approx(0, abs=1e-5)


def test_a_head_that_servers_would_drop_stays_tied():
    reference = tiny.train(tiny.by_hand(with_twins("gemma2"), *LAYERS), data=with_token(END))
    run = quiet_run(with_twins("gemma2"), FreezeTopN(2), data=with_token(END))
    tiny.assert_same_run(run, reference)
    assert run.model.config.tie_word_embeddings


def test_a_head_that_also_would_freeze_trains():
    reference = tiny.train(tiny.by_hand(with_twins(is_tied=False), *tiny.llama_prefix()), data=with_token(END))
    run = quiet_run(with_twins(is_tied=False), FreezeTopN(2, also="lm_head"), data=with_token(END))
    tiny.assert_same_run(run, reference)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("mode", ["off", "reentrant"])
def test_a_new_token_learns_as_under_a_stock_trainer(is_tied, mode):
    data = with_token(NEW, column=4, is_scored=False)
    reference = tiny.train(tiny.by_hand(resized(is_tied), *LAYERS), data=data)
    tiny.assert_same_run(quiet_run(resized(is_tied), FreezeTopN(2), data=data, **tiny.checkpointing(mode)), reference)


def test_a_token_that_was_added_to_the_tokenizer_alone_learns():
    folder = tiny.saved_model()
    words = AutoTokenizer.from_pretrained(folder)
    words.add_tokens(["<tool>"])  # the embedding has rows to spare
    data = with_token(words.convert_tokens_to_ids("<tool>"), column=4)
    reference = tiny.train(tiny.by_hand(AutoModelForCausalLM.from_pretrained(folder), *LAYERS), data=data)
    run = tiny.trainer(AutoModelForCausalLM.from_pretrained(folder), FreezeTopN(2), data=data)
    run.processing_class = words
    run.train()
    tiny.assert_same_weights(run.model, reference.model)


@pytest.mark.parametrize("start", ["at the mean", "as copies of a row"])
def test_tokens_that_an_earlier_script_added_and_saved_learn(start):
    prepared = resized()
    if start != "at the mean":
        prepared.model.embed_tokens.weight.data[NEW:] = prepared.model.embed_tokens.weight.data[5]
    prepared.save_pretrained("prepared")
    data = with_token(NEW, 4, count=8) + with_token(NEW + 1, 4, count=8)
    reference = tiny.train(tiny.by_hand(AutoModelForCausalLM.from_pretrained("prepared"), *LAYERS), data=data)
    tiny.assert_same_run(
        quiet_run(AutoModelForCausalLM.from_pretrained("prepared"), FreezeTopN(2), data=data), reference
    )


def test_a_trainer_that_is_made_twice_lets_them_learn_too():
    subject, data = resized(), with_token(NEW, 4)
    tiny.trainer(subject, FreezeTopN(2), data=data)
    tiny.assert_same_run(quiet_run(subject, FreezeTopN(2), data=data), quiet_run(resized(), FreezeTopN(2), data=data))


@pytest.mark.parametrize("source", [list, Stream])
def test_a_special_token_in_one_sample_of_thousands_is_learnt_or_told(source):
    words = tiny.byte_tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<|unused|>", "<|end|>"]})
    data = source(tiny.samples(40) + with_token(END, count=1) + tiny.samples(4000))
    run = tiny.trainer(with_twins(), FreezeTopN(2), LintConfig(ignore=["eos-never-scored"]), data=data, max_steps=24)
    run.processing_class = words
    assert alarms(run.train) == (set() if source is list else {"twin-tokens"}) and run.state.global_step == 24
    assert run.model.lm_head.weight.requires_grad == (source is list)


def test_one_odd_sample_stops_nothing_even_if_it_comes_first():
    (odd,) = with_token(END, column=slice(4, 8), count=1)
    assert quiet_run(with_twins(), FreezeTopN(2), data=Stream([odd, *tiny.samples()])).state.global_step == 3


@pytest.mark.parametrize("column", ["prompt", "chosen"])
def test_a_preference_runs_tokens_are_found_and_its_reference_stays_as_it_was(column):
    import trl
    from datasets import Dataset

    words = tiny.byte_tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<|unused|>", "<|end|>"]})
    pair = dict(prompt="say it", chosen=" yes", rejected=" no")
    data = Dataset.from_list([{**pair, column: pair[column] + "<|end|>"}] * 8)
    settings = dict(args=tiny.arguments(kind=trl.DPOConfig, bf16=False), train_dataset=data, processing_class=words)
    run = trl.DPOTrainer(with_twins(), with_twins(), **settings, callbacks=[FreezeTopN(2)])
    assert not told(run.train) and run.model.lm_head.weight.requires_grad == (column == "chosen")
    tiny.assert_same_weights(run.ref_model, with_twins())


def test_a_reserved_token_whose_embedding_is_zeros_learns():
    subject = tiny.model()
    subject.model.embed_tokens.weight.data[END] = 0
    assert quiet_run(subject, FreezeTopN(2), data=with_token(END, column=4)).model.model.embed_tokens.weight[END].any()


def test_one_sample_of_thousands_is_enough_for_a_new_token():
    data = tiny.samples(3000) + with_token(NEW, column=4, count=1)
    reference = tiny.train(tiny.by_hand(resized(), *LAYERS), data=data)
    tiny.assert_same_run(quiet_run(resized(), FreezeTopN(2), data=data), reference)


def padded_with_a_new_token():
    data = with_token(NEW)
    return resized(True), [{**sample, "attention_mask": (sample["input_ids"] != NEW).long()} for sample in data]


@pytest.mark.parametrize(
    "case",
    [
        lambda: (resized(True), tiny.samples()),
        lambda: (with_twins(), with_token(END, is_scored=False)),
        lambda: (with_twins(), tiny.samples(99) + with_token(END, count=1)),
        padded_with_a_new_token,
    ],
)
@pytest.mark.parametrize("source", [list, Stream])
def test_a_run_without_such_tokens_pays_nothing(case, source):
    subject, data = case()
    reference = tiny.train(tiny.by_hand(subject, *tiny.llama_prefix()), data=source(data))
    tiny.assert_same_run(quiet_run(case()[0], FreezeTopN(2), data=source(data)), reference)


@pytest.mark.parametrize(
    ("build", "token", "code", "printed", "cure"),
    [
        (with_twins, END, "twin-tokens", "untie_head=True", dict(untie_head=True)),
        (lambda: with_twins("gemma2"), END, "twin-tokens", "keep=['lm_head']", dict(keep=["lm_head"])),
        (resized, NEW, "new-tokens-frozen", "keep=['model.embed_tokens']", dict(keep=["model.embed_tokens"])),
    ],
)
def test_data_that_cannot_be_read_ahead_stops_the_run_at_once_with_a_cure(build, token, code, printed, cure):
    data = Stream(with_token(token))
    run = tiny.trainer(build(), FreezeTopN(2), data=data)
    (error,) = told(run.train)
    assert f"error [{code}]" in error and printed in error and run.state.global_step == 0
    assert quiet_run(build(), FreezeTopN(2, **cure), data=data).state.global_step == 3
    assert quiet_run(build(), FreezeTopN(2), LintConfig(ignore=[code]), data=data).state.global_step == 3


def test_a_new_token_that_comes_late_in_a_stream_is_told_and_ends_nothing():
    run = tiny.trainer(resized(), FreezeTopN(2), data=Stream(tiny.samples(40) + with_token(NEW)), max_steps=24)
    (warning,) = told(run.train)
    assert "warning [new-tokens-frozen]" in warning and run.state.global_step == 24


@pytest.mark.parametrize(("spread", "steps"), [(0, 0), (1e-3, 3)])
@pytest.mark.parametrize("n", [0, 2])
def test_a_head_that_peft_froze_stops_the_run_only_if_the_token_is_hopeless(spread, steps, n):
    run = tiny.trainer(tiny.with_lora(with_twins(spread=spread)), FreezeTopN(n), data=with_token(END))
    (text,) = told(run.train)
    assert codes_in([text]) == {"twin-tokens"} and "modules_to_save" in text and run.state.global_step == steps


def test_new_tokens_under_lora_are_told_once():
    data = with_token(NEW, column=4, is_scored=False)
    (warning,) = told(lambda: tiny.train(tiny.with_lora(resized()), FreezeTopN(2), data=data))
    assert "warning [new-tokens-frozen]" in warning and "trainable_token_indices" in warning


def test_a_loop_of_ones_own_is_warned():
    assert alarms(lambda: freeze(resized(), 2)) == {"new-tokens-frozen"}
    assert not told(lambda: freeze(resized(), 2, keep=["embed_tokens"]))


CASES = {"twins": (with_twins, END), "new": (resized, NEW)}


@pytest.mark.parametrize(("build", "token"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("slim", [False, True])
def test_a_resume_trains_the_same_weights_and_the_export_is_the_trained_model(build, token, slim):
    settings = dict(max_steps=4, save_strategy="steps", save_steps=2, data=with_token(token))
    unbroken = quiet_run(build(), FreezeTopN(2, slim_checkpoints=slim), **settings)
    shutil.rmtree("out/checkpoint-4")
    settings["data"] = Stream(with_token(token)) if slim else settings["data"]  # only the record tells, then
    resumed = quiet_run(build(), FreezeTopN(2, slim_checkpoints=slim), resume=True, **settings)
    assert resumed.model.lm_head.weight.requires_grad and verify_checkpoint("out").findings == []
    if not slim:  # a stream comes in another order
        tiny.assert_same_weights(resumed.model, unbroken.model)
    assert main(["export", "out", "served"]) == 0
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("served"), resumed.model)


def test_a_checkpoint_whose_head_stayed_frozen_still_resumes():
    settings = dict(max_steps=4, save_strategy="steps", save_steps=2, data=with_token(END))
    unbroken = tiny.train(with_twins(), FreezeTopN(2), LintConfig(ignore=["twin-tokens"]), **settings)
    record = Path("out/checkpoint-2/hf_freeze.json")
    record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "for_tokens"}))
    run = tiny.trainer(with_twins(), FreezeTopN(2), **settings)
    assert alarms(lambda: run.train("out/checkpoint-2")) == {"twin-tokens"}
    tiny.assert_same_weights(run.model, unbroken.model)


@pytest.mark.parametrize(("build", "token"), CASES.values(), ids=CASES)
def test_an_optimizer_that_exists_already_is_given_what_trains(build, token):
    run = tiny.trainer(build(), FreezeTopN(2), data=with_token(token), weight_decay=0.0)
    run.create_optimizer()
    assert not told(run.train)
    tiny.assert_same_run(run, tiny.train(build(), FreezeTopN(2), data=with_token(token), weight_decay=0.0))


@pytest.mark.parametrize(("build", "token"), CASES.values(), ids=CASES)
def test_a_streamed_run_has_a_resident_ones_bits(build, token):
    settings = dict(data=with_token(token), **tiny.checkpointing("non-reentrant"))
    tiny.assert_same_run(quiet_run(build(), streamed(2), **settings), quiet_run(build(), FreezeTopN(2), **settings))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_what_was_held_in_16_bits_trains_in_fp32(kind):
    def run(**options):
        subject = with_twins(kind, spread=0, build=from_bf16)
        return quiet_run(subject, FreezeTopN(2, **options), data=with_token(END), bf16=True)

    tiny.assert_same_run(run(), run(store_16bit=False))


def test_auto_plans_for_what_the_tokens_need():
    run = quiet_run(resized(), FreezeTopN("auto", train_every=2, gpu_memory="80GB"), data=with_token(NEW, 4))
    start = resized().model.embed_tokens.weight[NEW]
    assert (run.model.model.embed_tokens.weight[NEW].cpu() - start).abs().max() > 1e-2


@pytest.mark.hub
@pytest.mark.parametrize(("ending", "unties"), [("<|im_end|>", True), ("<|endoftext|>", False)])
def test_a_real_base_models_end_of_turn_token_has_twins_and_its_text_has_none(ending, unties):
    folder = tiny.from_hub("HuggingFaceTB/SmolLM2-135M")
    words = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    ids = words(f"On Wednesday and Thursday she sold 6 or 7 clips.{ending}")["input_ids"]
    subject = AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=2, dtype=torch.float32)
    data = [{"input_ids": ids, "labels": ids}] * 2
    quiet_run(subject, FreezeTopN(1), data=data, collator=DataCollatorForSeq2Seq(words), max_steps=1)
    assert subject.config.tie_word_embeddings != unties
