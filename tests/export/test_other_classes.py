"""Exporting models that are no plain causal LM, or that trained as another class than their base names."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from helpers import tiny
from helpers.exports import IDS, disturbed, edit_json, export, layout_of, load, logits, saved_base, tensors_in
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint

peft = pytest.importorskip("peft")


def with_saved_adapter(model, **settings):
    model = disturbed(peft.get_peft_model(model, peft.LoraConfig(r=4, **settings)))
    model.save_pretrained("adapter")
    return model


def output(model):
    decoder_inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.cpu().eval()(input_ids=IDS, **decoder_inputs)[0]


def saved_t5(has_own_head=False):
    """Save a tiny T5 as "base", and load it. Flan-T5 has its own head."""
    sizes = dict(vocab_size=tiny.VOCAB, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, tie_word_embeddings=not has_own_head)
    transformers.T5ForConditionalGeneration(config).save_pretrained("base")
    tiny.byte_tokenizer().save_pretrained("base")
    if has_own_head:
        tensors = {key: value.clone() for key, value in tensors_in("base").items()}
        save_file(tensors | {"lm_head.weight": torch.randn(tiny.VOCAB, 32)}, "base/model.safetensors", {"format": "pt"})
        edit_json("base/config.json", tie_word_embeddings=False)
    return AutoModelForSeq2SeqLM.from_pretrained("base")


def test_a_t5_with_its_own_head_verifies_and_exports():
    model = disturbed(saved_t5(has_own_head=True))
    model.save_pretrained("tuned")
    assert verify_checkpoint("tuned").findings == []
    for out, flags in {"alone": [], "as_base": ["--base", "base"]}.items():
        export("tuned", out, *flags)
        torch.testing.assert_close(output(AutoModelForSeq2SeqLM.from_pretrained(out)), output(model))
    model = with_saved_adapter(AutoModelForSeq2SeqLM.from_pretrained("base"), target_modules=["q", "lm_head"])
    export("adapter", "merged")
    merged = AutoModelForSeq2SeqLM.from_pretrained("merged")
    torch.testing.assert_close(output(merged), output(model), rtol=1e-3, atol=1e-3)


def test_a_t5_is_not_untied_since_that_would_rescale_its_logits():
    with_saved_adapter(saved_t5(), modules_to_save=["lm_head"])
    with pytest.raises(FreezeError, match="cannot be untied"):
        export("adapter", "out")


def test_a_new_generation_config_keeps_the_tokens_of_the_config():
    with_saved_adapter(saved_t5())
    Path("base/generation_config.json").unlink()
    export("adapter", "out")
    model = AutoModelForSeq2SeqLM.from_pretrained("out")
    assert len(model.generation_config.eos_token_id) == 2 and model.generate(IDS, max_new_tokens=1)[0, 0] == 0


def test_an_adapter_for_the_body_alone_is_merged_into_the_whole_base():
    model = with_saved_adapter(AutoModel.from_pretrained(saved_base()), target_modules=["q_proj"])
    export("adapter", "out")
    torch.testing.assert_close(output(AutoModel.from_pretrained("out")), output(model))
    assert layout_of("out") == layout_of("base")


def test_a_classifiers_adapter_is_refused_with_a_fix_that_works():
    def classifier(folder):
        return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, pad_token_id=0)

    model = with_saved_adapter(classifier(saved_base()), task_type="SEQ_CLS", target_modules=["q_proj"])
    with pytest.raises(FreezeError, match="lacks this SEQ_CLS head"):
        export("adapter", "out")
    classifier("base").save_pretrained("with_head")
    export("adapter", "out", "--base", "with_head")
    torch.testing.assert_close(output(classifier("out")), output(model))


@pytest.mark.skipif(not hasattr(transformers, "Qwen3_5Config"), reason="this transformers has no Qwen3.5")
def test_a_vision_model_that_trained_as_a_causal_lm_exports_in_every_way():
    text = dict(tiny.SIZES, head_dim=8, layer_types=["full_attention"] * 4)
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained("base")

    model = tiny.train(load("base"), FreezeTopN(2), save_strategy="steps").model
    export("out", "whole", "--base", "base")
    export("out", "changes", "--changes_only")
    export("changes", "again")
    for folder in ("whole", "again"):
        torch.testing.assert_close(logits(load(folder)), logits(model))

    model = with_saved_adapter(load("base"), target_modules=["q_proj"])
    export("adapter", "merged")
    torch.testing.assert_close(logits(load("merged")), logits(model))
    assert layout_of("merged") == layout_of("base")
