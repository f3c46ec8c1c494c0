"""Exporting models that are no plain causal LM, or that trained as another class than their base names."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from helpers import families, tiny
from helpers.damage import rewrite
from helpers.exports import IDS, disturbed, edit_json, export, layout_of, load, logits, saved_base, tensors_in
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint
from hf_freeze.cli import main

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
def test_a_vision_model_that_trained_as_a_causal_lm_exports_in_every_way(capsys):
    text = dict(tiny.SIZES, head_dim=8, layer_types=["full_attention"] * 4)
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained("base")

    rewrite(lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2, 2)}, "base/model.safetensors")

    model = tiny.train(load("base"), FreezeTopN(2), save_strategy="steps").model
    export("out", "whole")
    assert main(["export", "out", "changes", "--changes_only"]) == 0
    for text in (capsys.readouterr().out.splitlines()[-1], Path("changes/README.md").read_text()):
        assert "does nothing on Qwen3_5ForConditionalGeneration" in text
    export("changes", "again")
    for folder in ("whole", "again"):
        as_named = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(folder)
        torch.testing.assert_close(logits(as_named), logits(model))
        assert layout_of(folder) == layout_of("base")

    model = with_saved_adapter(load("base"), target_modules=["q_proj"])
    export("adapter", "merged")
    torch.testing.assert_close(logits(load("merged")), logits(model))
    assert layout_of("merged") == layout_of("base")


@pytest.mark.parametrize("method", ["layers", "lora"])
def test_a_classifier_on_a_language_model_is_exported_as_a_classifier(method):
    model = AutoModelForSequenceClassification.from_pretrained(saved_base(), num_labels=3, pad_token_id=5)
    model = tiny.with_lora(model, task_type="SEQ_CLS") if method == "lora" else model
    tiny.train(model, FreezeTopN(2), data=families.samples("llama classifier")).save_model()
    export("out", "whole")
    exported = AutoModelForSequenceClassification.from_pretrained("whole")
    torch.testing.assert_close(output(exported), output(model))
    assert exported.config.pad_token_id == 5 and "lm_head.weight" not in tensors_in("whole")


def test_changes_only_refuses_a_classifier_that_pools_by_another_pad_token():
    AutoModelForSequenceClassification.from_config(tiny.config(num_labels=3)).save_pretrained("base")
    model = AutoModelForSequenceClassification.from_pretrained("base", pad_token_id=5)
    tiny.train(model, FreezeTopN(2), data=families.samples("llama classifier")).save_model()
    with pytest.raises(FreezeError, match="another pad_token_id"):
        export("out", "changes", "--changes_only")


def test_a_head_that_began_at_random_and_is_in_no_file_is_refused():
    model = tiny.with_lora(AutoModelForSequenceClassification.from_pretrained(saved_base(), num_labels=3))
    data = families.samples("llama classifier")
    tiny.train(model, FreezeTopN(0, lint=False), data=data, label_names=["labels"]).save_model()
    with pytest.raises(FreezeError, match="score.weight began at random"):
        export("out", "whole")


def test_a_run_with_fewer_layers_does_not_get_the_others_back():
    run = tiny.train(tiny.AutoModelForCausalLM.from_pretrained(saved_base(), num_hidden_layers=3), FreezeTopN(1))
    run.save_model()
    export("out", "whole")
    torch.testing.assert_close(logits(load("whole")), logits(run.model))


@pytest.mark.parametrize("family", ["wav2vec2", "bart", "whisper"])
def test_an_adapter_of_a_model_without_plain_token_embeddings_merges_with_no_record(family):
    families.save_base(family, "base")
    model = getattr(transformers, families.FAMILIES[family].tuned_as).from_pretrained("base")
    if family == "bart":  # whose final_logits_bias grows too, and is not saved
        model.resize_token_embeddings(tiny.VOCAB + 2)
    heads = ["proj_out"] if family == "whisper" else None
    model = with_saved_adapter(model, target_modules=["q_proj"], modules_to_save=heads)
    export("adapter", "out")
    torch.testing.assert_close(families.served(family, "out")[0], families.logits(family, model))


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_head_that_servers_drop_is_kept_tied_if_it_can_be_and_else_told_of(is_apart, capsys):
    model = load(saved_base(kind="gemma2"))
    with tiny.warned():
        tiny.train(model, FreezeTopN(2, untie_head=True))
        if not is_apart:
            model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
        tiny.trainer(model, FreezeTopN(2)).save_model()
    assert main(["export", "out", "whole"]) == 0
    assert is_apart != load("whole").config.tie_word_embeddings
    torch.testing.assert_close(logits(load("whole")), logits(model))
    for text in (capsys.readouterr().out.splitlines()[-1], Path("whole/README.md").read_text()):
        assert ("vLLM and llama.cpp will drop the head" in text) == is_apart


class WithAnotherLoss(transformers.LlamaForCausalLM):
    pass


class WithAnotherHead(transformers.LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.model, self.head = transformers.LlamaModel(config), torch.nn.Linear(config.hidden_size, 1)
        self.post_init()

    def forward(self, input_ids, labels=None):
        return (self.head(self.model(input_ids)[0]).square().mean(),)


@pytest.mark.parametrize(
    ("kind", "named"), [(WithAnotherLoss, "LlamaForCausalLM"), (WithAnotherHead, "WithAnotherHead")]
)
def test_a_class_of_the_scripts_own_keeps_its_weights_and_is_told_of(kind, named):
    run = tiny.train(kind.from_pretrained(saved_base()), FreezeTopN(2))
    run.save_model()
    assert f"trained as the class {kind.__name__}" in str(export("out", "whole")["findings"])
    exported = kind.from_pretrained("whole")
    tiny.assert_same_weights(exported, run.model)
    assert exported.config.architectures == [named]


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels):
        return (self.inner(input_ids=input_ids, labels=labels).loss,)


@pytest.mark.parametrize("change", ["wrapped", "wrapped with lora", "a head with a bias"])
def test_a_model_that_its_class_would_not_load_is_refused(change):
    model = load(saved_base())
    if change == "a head with a bias":
        model.lm_head = torch.nn.Linear(32, tiny.VOCAB)
    else:
        model = Wrapper(tiny.with_lora(model) if "lora" in change else model)
    tiny.train(model, FreezeTopN(2)).save_model()
    with pytest.raises(FreezeError, match="has no place for"):
        export("out", "whole")
