"""A tied head can be given a copy of its own, and a frozen one says which tokens it cannot tell apart."""

import json

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.folders import SAVING
from helpers.models import from_bf16, llava, untied, with_images
from hf_freeze import FreezeError, FreezeTopN, plan_memory, verify_checkpoint


def tied(kind="llama"):
    return from_bf16(kind, tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("kind", "prefixes"), [("gemma2", tiny.llama_prefix()), ("gpt2", ("wte", "wpe", "h.0", "h.1"))]
)
@pytest.mark.parametrize("mode", ["off", "reentrant"])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_head_learns_backward_stops_and_the_save_is_untied(kind, prefixes, mode, bf16, capsys):
    reference = tiny.train(tiny.by_hand(untied(tied(kind)), *prefixes), bf16=bf16)
    with tiny.warned() as warnings:
        run = tiny.train(tied(kind), FreezeTopN(2, untie_head=True), bf16=bf16, **tiny.checkpointing(mode))
        run.save_model()
    tiny.assert_same_run(run, reference)
    assert "backward stopped at layer 2" in capsys.readouterr().err
    assert ["[head-not-served]" in text for text in warnings] == [True] * (kind == "gemma2")
    assert json.loads(tiny.Path("out/config.json").read_text())["tie_word_embeddings"] is False
    run.model.tie_weights()
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out"), run.model)
    assert verify_checkpoint("out").findings == []


@pytest.mark.parametrize(
    ("kind", "servers"),
    [
        ("qwen2", []),
        ("cohere", ["vLLM"]),
        ("lfm2", ["vLLM"]),
        ("gemma", ["llama.cpp"]),
        ("gemma2", ["vLLM", "llama.cpp"]),
    ],
)
@pytest.mark.parametrize("way", ["option", "by hand", "tied"])
def test_a_head_that_servers_would_drop_is_a_warning_before_the_first_step(kind, servers, way):
    def stop(**_):
        raise KeyboardInterrupt

    subject = untied(tied(kind)) if way == "by hand" else tied(kind)
    with tiny.warned() as warnings, pytest.raises(KeyboardInterrupt):
        tiny.train(subject, FreezeTopN(2, untie_head=way == "option"), tiny.on("step_begin", stop))
    named = [server for server in ("vLLM", "llama.cpp") if server in "".join(warnings)]
    assert named == ([] if way == "tied" else servers)


def test_a_model_with_a_text_config_of_its_own():
    subject = llava()
    subject.config.tie_word_embeddings = subject.config.text_config.tie_word_embeddings = True
    subject.tie_weights()
    assert subject.lm_head.weight is subject.get_input_embeddings().weight
    tiny.train(subject, FreezeTopN(2, untie_head=True), data=with_images()).save_model()
    assert not torch.equal(subject.lm_head.weight, subject.get_input_embeddings().weight)
    tiny.assert_same_weights(type(subject).from_pretrained("out"), subject)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.smoke
def test_it_resumes_and_the_cache_still_hits(late, capsys):
    settings = {**SAVING, "max_steps": 12, "data": tiny.samples(4), "learning_rate": 1e-3}
    unbroken = tiny.train(tied(), FreezeTopN(2, untie_head=True), **settings)
    callback = FreezeTopN(2, untie_head=True, cache_dir="cache", slim_checkpoints=True)
    resumed = tiny.trainer(tied(), *[callback] * (not late), folder="again", **settings)
    if late:
        resumed.add_callback(callback)
    resumed.train("out/checkpoint-2")
    tiny.assert_same_weights(resumed.model, unbroken.model, 1e-5)
    assert "skipped in 5 batches" in capsys.readouterr().err
    with pytest.raises(FreezeError, match="Resume with the"):
        tiny.train(tied(), FreezeTopN(2), resume="out/checkpoint-2", folder="tied", **settings)


def test_an_optimizer_of_the_users_own_is_given_the_head():
    def run_with(subject, *callbacks):
        optimizer = torch.optim.AdamW(subject.named_parameters(), lr=1e-2)
        settings = dict(train_dataset=tiny.samples(), optimizers=(optimizer, None), callbacks=list(callbacks))
        run = tiny.Trainer(subject, tiny.arguments(), **settings)
        run.train()
        return run

    reference = run_with(tiny.by_hand(untied(tied()), *tiny.llama_prefix()))
    tiny.assert_same_run(run_with(tied(), FreezeTopN(2, untie_head=True)), reference)


def test_a_head_that_is_not_tied_is_left_alone():
    tiny.assert_same_run(*(tiny.train(tiny.model(), FreezeTopN(2, untie_head=on)) for on in (True, False)))


def t5():
    return transformers.AutoModelForSeq2SeqLM.from_config(tiny.config("t5", d_ff=48, tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("build", "fix"), [(lambda: tiny.with_lora(tied()), "modules_to_save"), (t5, "name it in keep")]
)
def test_where_the_save_would_lose_or_change_it_it_is_refused(build, fix):
    subject = build()
    with pytest.raises(FreezeError, match=fix):
        tiny.trainer(subject, FreezeTopN(2, untie_head=True))
    assert subject.get_output_embeddings().weight is subject.get_input_embeddings().weight


def test_the_planner_counts_the_copy():
    folder, settings = tiny.saved_model(tie_word_embeddings=True), dict(seq_len=10, gpu_memory="80GB", n=2)
    plain, plan = (plan_memory(folder, untie_head=on, **settings) for on in (False, True))
    assert plan.trainable_parameters - plain.trainable_parameters == tiny.VOCAB * 32
    assert plan.parts["frozen_weights"] == plain.parts["frozen_weights"]
