"""On every kind of model, a run equals a plain, uncheckpointed one that was frozen by hand."""

import pytest
import torch
import transformers
from torch import nn

from helpers import lookalikes, tiny
from helpers.models import llava, with_images
from hf_freeze import FreezeTopN


def t5():
    torch.manual_seed(0)
    sizes = dict(vocab_size=tiny.VOCAB, d_model=32, d_kv=8, d_ff=48, num_layers=4, num_heads=4, dropout_rate=0.0)
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def classifier(kind, **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(tiny.config(kind, **changes))


def with_classes():
    return [{**sample, "labels": int(sample["labels"][0] % 2)} for sample in tiny.samples()]


class OwnModule(nn.Module):
    """The head is registered first and called around the backbone; the side branch feeds no layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 2))
        self.side = nn.Embedding(tiny.VOCAB, 32)
        self.backbone = tiny.model().model

    def gradient_checkpointing_enable(self, **settings):
        self.backbone.gradient_checkpointing_enable(**settings)

    def forward(self, input_ids, labels):
        extra = self.side(input_ids)
        logits = self.head((self.backbone(input_ids).last_hidden_state + extra).mean(1))
        return {"loss": nn.functional.cross_entropy(logits, labels)}


LLAMA = tiny.llama_prefix()
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
CASES = {
    **{
        kind: (lambda kind=kind: tiny.model(kind), LLAMA, None)
        for kind in ("llama", "qwen2", "qwen3", "mixtral", "qwen2_moe", "gemma2", "jamba")
    },
    "gpt2": (lambda: tiny.model("gpt2"), ("wte", "wpe", "h.0", "h.1"), None),
    "gpt2 with dropout": (lambda: tiny.model("gpt2", resid_pdrop=0.1), ("wte", "wpe", "h.0", "h.1"), None),
    "opt": (lambda: tiny.model("opt"), (*LLAMA, "embed_positions", "project_in"), None),
    "bloom": (lambda: tiny.model("bloom"), ("word_embeddings", "word_embeddings_layernorm", "h.0", "h.1"), None),
    "mamba": (lambda: tiny.model("mamba"), ("embeddings", "layers.0", "layers.1"), None),
    "qwen1": (lookalikes.qwen, ("wte", "h.0", "h.1"), None),
    "chatglm": (lookalikes.chatglm, ("word_embeddings", "layers.0", "layers.1"), None),
    "llava": (llava, ("vision_tower", "multi_modal_projector", *LLAMA), with_images),
    "t5": (t5, ("shared", "encoder", "block.0", "block.1"), None),
    "llama classifier": (lambda: classifier("llama"), LLAMA, with_classes),
    "bert classifier": (lambda: classifier("bert", **NO_DROPOUT), ("embeddings", "layer.0", "layer.1"), with_classes),
    "lora": (lambda: tiny.with_lora(tiny.model()), LLAMA, None),
    "own module": (OwnModule, LLAMA, with_classes),
}


@pytest.mark.parametrize("name", CASES)
def test_run_equals_a_plain_one_frozen_by_hand(name, capsys):
    build, prefixes, data = CASES[name]
    data = data() if data else None
    reference = tiny.train(tiny.by_hand(build(), *prefixes), data=data)
    for mode in ("off", "reentrant", "non-reentrant"):
        with tiny.warned() as warnings:
            run = tiny.train(build(), FreezeTopN(2), data=data, **tiny.checkpointing(mode))
        # Checkpointing changes the order in which these two sum their gradients.
        tiny.assert_same_run(run, reference, tolerance=1e-4 if name in ("t5", "chatglm") and mode != "off" else 0)
        assert "backward stopped at layer 2" in capsys.readouterr().err, mode
        assert not warnings


@pytest.mark.parametrize("mode", ["off", "default"])
@pytest.mark.slow
@torch._dynamo.config.patch(disable=False)
def test_a_compiled_model(mode, capsys):
    reference = tiny.train(tiny.by_hand(tiny.model(), *LLAMA))
    compiled = torch.compile(tiny.model(), backend="eager")
    run = tiny.train(compiled, FreezeTopN(2), remove_unused_columns=False, **tiny.checkpointing(mode))
    tiny.assert_same_weights(run.model, reference.model, 1e-5)
    assert "backward stopped at layer 2" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["off", "reentrant", "non-reentrant"])
def test_a_kept_projector_learns_across_the_prefix(mode, capsys):
    reference = tiny.train(tiny.by_hand(llava(), "vision_tower", *LLAMA), data=with_images())
    run = tiny.train(
        llava(), FreezeTopN(2, keep="multi_modal_projector"), data=with_images(), **tiny.checkpointing(mode)
    )
    tiny.assert_same_run(run, reference)
    assert "backward crosses layers 0-1" in capsys.readouterr().err


def test_a_tower_with_no_image_is_no_failure():
    with tiny.warned() as warnings:
        run = tiny.train(llava(), FreezeTopN(2, keep=["vision_tower"]))
    assert run.state.global_step == 3 and not warnings


def test_an_expert_that_no_token_chose_is_no_failure():
    subject = tiny.model("mixtral", num_local_experts=16, num_experts_per_tok=1)
    with tiny.warned() as warnings:
        run = tiny.train(subject, FreezeTopN(2), data=tiny.samples(length=2), save_strategy="steps")
    assert run.state.global_step == 3 and not warnings


@pytest.mark.parametrize("mode", ["off", "non-reentrant"])
def test_the_routers_auxiliary_loss_is_right_across_the_prefix(mode):
    def build():
        return tiny.model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)

    reference = tiny.train(tiny.by_hand(build(), *LLAMA))
    tiny.assert_same_run(tiny.train(build(), FreezeTopN(2), **tiny.checkpointing(mode)), reference)
    assert tiny.losses(reference) != tiny.losses(tiny.train(tiny.by_hand(tiny.model("mixtral"), *LLAMA)))
