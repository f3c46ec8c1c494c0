"""An export in 16 bits keeps a small update, and QLoRA's is merged into what it trained on."""

import shutil

import pytest
import torch
import transformers

from helpers import checkpoints_to_convert, tiny
from helpers.exports import codes, digests_under, export, layout_of, load, logits, saved_base, tensors_in
from hf_freeze import FreezeError, FreezeTopN

pytest.importorskip("peft")
SIZES = dict(hidden_size=128, intermediate_size=256)


def flat(folder):
    tensors = tensors_in(folder)
    return torch.cat([tensors[key].float().flatten() for key in sorted(tensors)])


def share_kept(folder):
    """How much of the update in the fp32 export "exact" this one has."""
    update, kept = flat("exact") - flat("base"), flat(folder) - flat("base")
    return float(kept @ update / (update @ update))


def train(method, dtype, rate, kind="llama"):
    model = load(saved_base(kind=kind, dtype=dtype, **SIZES), dtype=torch.float32)
    if method == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    tiny.train(model, FreezeTopN(2), learning_rate=rate, weight_decay=0).save_model()
    export("out", "exact", "--dtype", "float32")


@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, 1e-5), (torch.float16, 1e-6)])
@pytest.mark.parametrize(("method", "kind"), [("layers", "llama"), ("lora", "llama"), ("lora", "mixtral")])
def test_a_small_update_is_kept_and_the_same_each_time(method, kind, dtype, rate):
    train(method, dtype, rate * (8 if method == "lora" else 1), kind)
    assert codes(export("out", "kept")) == {"rounding"} and layout_of("kept") == layout_of("base")
    assert share_kept("kept") == pytest.approx(1, abs=0.04)
    assert codes(export("out", "nearest", "--rounding", "nearest")) == {"update-rounded"}
    assert share_kept("nearest") < 0.85
    before = digests_under("kept")
    shutil.rmtree("kept")
    export("out", "kept")
    assert digests_under("kept") == before
    untouched = flat("exact") == flat("base")
    assert torch.equal(flat("kept")[untouched], flat("base")[untouched])


def test_a_large_update_is_rounded_to_nearest_unless_the_other_is_asked_for():
    train("layers", torch.bfloat16, 1e-2)
    export("out", "default")
    export("out", "stochastic", "--rounding", "stochastic")
    nearest = tensors_in("exact")["lm_head.weight"].bfloat16()
    assert torch.equal(tensors_in("default")["lm_head.weight"], nearest)
    assert not torch.equal(tensors_in("stochastic")["lm_head.weight"], nearest)


def test_norms_are_rounded_to_nearest_beside_matrices_and_kept_when_they_are_all_that_trained():
    train("layers", torch.bfloat16, 3e-4)
    export("out", "beside")
    assert torch.equal(tensors_in("beside")["model.norm.weight"], tensors_in("exact")["model.norm.weight"].bfloat16())
    model = load("base", dtype=torch.float32)
    for weight in model.parameters():
        weight.data += 1.5e-3 * (weight.ndim == 1)
    shutil.rmtree("exact")
    model.save_pretrained("exact")
    export("exact", "alone", "--base", "base")
    assert share_kept("alone") == pytest.approx(1, abs=0.2)


def test_a_cast_of_what_did_not_train_is_a_loaders():
    train("layers", torch.float32, 1e-5)
    export("out", "cast", "--dtype", "bfloat16")
    key = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(tensors_in("cast")[key], tensors_in("base")[key].bfloat16())


def in_4_bits(folder, **settings):
    pytest.importorskip("bitsandbytes")
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    return tiny.AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map="cpu")


def logits_in_training(model):
    """In evaluation on a CPU, bitsandbytes has another kernel, in bf16."""
    return model.train()(input_ids=torch.stack([sample["input_ids"] for sample in tiny.samples(2)])).logits.detach()


@pytest.mark.cpu
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("form", ["nf4", "fp4"])
def test_qlora_is_merged_into_the_weights_that_it_trained_on(form, nested):
    saved_base(hidden_size=256, intermediate_size=9000, num_hidden_layers=2)
    base = in_4_bits("base", bnb_4bit_quant_type=form, bnb_4bit_use_double_quant=nested)
    run = tiny.train(tiny.with_lora(base), FreezeTopN(0), max_steps=1)
    run.save_model()
    export("out", "shared", "--changes_only")
    for source in ("out", "shared"):
        assert codes(export(source, f"from-{source}")) == {"quantized-base"}
        torch.testing.assert_close(logits(load(f"from-{source}")), logits_in_training(run.model), rtol=0, atol=1e-4)
    assert "evaluate it again" in str(export("out", "original", "--merge_into", "original")["findings"])
    key = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(tensors_in("original")[key], tensors_in("base")[key])


@pytest.mark.cpu
def test_qlora_on_files_in_4_bits_needs_no_other_base():
    run = tiny.train(tiny.with_lora(checkpoints_to_convert.saved("nf4")()), FreezeTopN(0), save_strategy="steps")
    export("out", "served")
    torch.testing.assert_close(logits(load("served")), logits_in_training(run.model), rtol=0, atol=1e-4)
    with pytest.raises(FreezeError, match="is in 4 bits.*unquantized model with --base"):
        export("out", "refused", "--merge_into", "original")
    saved_base("plain")
    export("out", "original", "--merge_into", "original", "--base", "plain")


def test_a_dequantized_base_that_nothing_records_is_refused():
    tiny.with_lora(load(saved_base())).save_pretrained("adapter")
    with pytest.raises(FreezeError, match="Nothing records 4-bit weights"):
        export("adapter", "out", "--merge_into", "dequantized")
