"""Frozen weights are held in 16 bits with no change in the result."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.folders import SAVING
from helpers.models import from_bf16, narrow_share
from hf_freeze import FreezeTopN, freeze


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
        ids = tiny.samples(1)[0]["input_ids"][None].to(tiny.DEVICE)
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
