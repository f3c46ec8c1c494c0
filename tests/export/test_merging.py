"""An exported adapter is what peft's own merge gives."""

import json
from pathlib import Path

import pytest
import torch

from helpers import checkpoints_to_convert, tiny
from helpers.damage import rewrite
from helpers.exports import (
    codes,
    digests_under,
    disturbed,
    edit_json,
    export,
    layout_of,
    load,
    logits,
    saved_base,
    tensors_in,
)
from hf_freeze import FreezeError, FreezeTopN

peft = pytest.importorskip("peft")
needs_v5 = pytest.mark.skipif(not tiny.V5, reason="transformers 4 does not stack experts")
ATTENTION = dict(target_modules=["q_proj", "v_proj"])
WIDE = dict(hidden_size=256, intermediate_size=9001, vocab_size=9001, num_hidden_layers=1)  # for several blocks


def save_adapter(base, config, folder="adapter", **saving):
    """Give a model an adapter with random values, save that, and return the model."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, **config) if isinstance(config, dict) else config
    model = disturbed(peft.get_peft_model(base, config))
    model.save_pretrained(folder, **saving)
    return model


def assert_same_state(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "sizes", "config"),
    [
        pytest.param("llama", {}, dict(target_modules="all-linear"), marks=pytest.mark.smoke),
        (
            "llama",
            dict(hidden_size=512, intermediate_size=9001, num_hidden_layers=1),
            dict(target_modules="all-linear"),
        ),
        ("llama", WIDE, dict(target_modules=["up_proj"], use_dora=True)),
        ("llama", WIDE, dict(target_modules=["embed_tokens", "lm_head"])),
        ("llama", WIDE, dict(**ATTENTION, trainable_token_indices=[3, 9000])),
        ("llama", {}, dict(**ATTENTION, rank_pattern={"1.self_attn.q_proj": 2}, alpha_pattern={"v_proj": 64})),
        ("llama", {}, dict(**ATTENTION, use_rslora=True, layers_to_transform=[1, 3])),
        ("llama", {}, dict(target_modules=["up_proj", "embed_tokens"], use_dora=True)),
        ("llama", {}, dict(**ATTENTION, modules_to_save=["lm_head", "norm"])),
        ("llama", {}, dict(**ATTENTION, trainable_token_indices=[3, 7])),
        ("llama", {"tie_word_embeddings": True}, dict(**ATTENTION, trainable_token_indices=[3, 7])),
        ("qwen2", {}, dict(**ATTENTION, bias="all")),
        ("qwen2", {}, dict(**ATTENTION, lora_bias=True)),
        ("gpt2", {}, dict(target_modules=["c_attn"], fan_in_fan_out=True)),
        ("mixtral", {}, ATTENTION),
        ("mixtral", {}, dict(target_modules="all-linear")),
        pytest.param("qwen3_moe", {}, dict(target_modules=[], target_parameters=["experts.down_proj"]), marks=needs_v5),
    ],
)
def test_the_export_has_the_bits_of_pefts_merge_in_the_bases_layout(kind, sizes, config, dtype):
    save_adapter(load(saved_base(kind=kind, dtype=dtype, **sizes)), config)
    before = digests_under(".")
    export("adapter", "out", "--rounding", "nearest")
    assert_same_state(load("out"), peft.PeftModel.from_pretrained(load("base"), "adapter").merge_and_unload())
    assert layout_of("out") == layout_of("base") and digests_under(".").items() >= before.items()
    assert not torch.equal(logits(load("out")), logits(load("base")))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        ATTENTION,
        dict(target_modules=["embed_tokens"]),
        dict(target_modules=["lm_head"]),
        dict(**ATTENTION, modules_to_save=["embed_tokens", "lm_head"]),
        dict(**ATTENTION, modules_to_save=["lm_head"]),
        dict(**ATTENTION, trainable_token_indices=[tiny.VOCAB + 1]),
    ],
)
def test_added_tokens_and_tied_heads_give_the_logits_of_the_model_that_trained(config, tied):
    base = load(saved_base(tie_word_embeddings=tied))
    base.resize_token_embeddings(tiny.VOCAB + 8)
    trained = save_adapter(base, config)
    if len(config["target_modules"]) == 1 and not tied:
        with pytest.raises(FreezeError, match="added rows are lost"):
            export("adapter", "out")
        return
    report = export("adapter", "out")
    exported = load("out")
    torch.testing.assert_close(logits(exported), logits(trained))
    stays_tied = (
        tied and config.keys() != {"target_modules", "modules_to_save"} and "q_proj" in config["target_modules"]
    )
    assert exported.config.tie_word_embeddings == stays_tied and ("untied" in codes(report)) == (
        tied and not stays_tied
    )


@needs_v5
@pytest.mark.parametrize("form", ["fp8", "gpt_oss"])
def test_a_base_in_fp8_or_mxfp4_is_unpacked_as_it_was_for_training(form):
    load_unpacked = checkpoints_to_convert.saved(form)
    save_adapter(load_unpacked(lazily=False), dict(**ATTENTION, target_parameters=["experts.down_proj"]))
    assert "quantized-base" in codes(export("adapter", "out", "--rounding", "nearest"))
    merged = peft.PeftModel.from_pretrained(load_unpacked(lazily=False).bfloat16(), "adapter").merge_and_unload()
    assert_same_state(load("out"), merged)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (lambda: dict(**ATTENTION, init_lora_weights="pissa"), "pissa"),
        pytest.param(
            lambda: dict(**ATTENTION, kasa_config=peft.KasaConfig()),
            "kasa",
            marks=pytest.mark.skipif(not hasattr(peft, "KasaConfig"), reason="this peft has no KaSA"),
        ),
        (lambda: dict(**ATTENTION, layer_replication=[[0, 3], [2, 4]]), "layer_replication"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(config, name):
    save_adapter(load(saved_base()), config())
    with pytest.raises(FreezeError, match=name):
        export("adapter", "out")


@pytest.mark.parametrize("sizes", [dict(num_hidden_layers=3), dict(num_hidden_layers=5), dict(hidden_size=64)])
def test_a_base_of_another_shape_is_refused_without_any_record(sizes):
    save_adapter(load(saved_base()), ATTENTION)
    with pytest.raises(FreezeError, match="--base"):
        export("adapter", "out", "--base", saved_base("other", **sizes))


@pytest.mark.parametrize("loaded_in", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("streams", [False, True])
def test_a_base_of_other_values_is_refused_by_our_record(streams, loaded_in):
    subject = tiny.with_lora(load(saved_base(), dtype=loaded_in))
    tiny.train(subject, FreezeTopN(0, stream_weights=streams), save_strategy="steps", **tiny.checkpointing("default"))
    assert codes(export("out", "served")) == set()
    export("out", "shared", "--changes_only")
    for adapter in ("out", "shared"):
        with pytest.raises(FreezeError, match="other is not the model that was trained on"):
            export(adapter, "wrong", "--base", saved_base("other", seed=1))


def test_a_base_that_has_moved_is_asked_for_and_older_files_are_read():
    trained = save_adapter(load(saved_base()), ATTENTION, safe_serialization=False)
    Path("adapter/adapter_config.json").write_text(
        json.dumps(json.loads(Path("adapter/adapter_config.json").read_text()) | {"base_model_name_or_path": "./gone"})
    )
    with pytest.raises(FreezeError, match="./gone is not there.*--base"):
        export("adapter", "out")
    state = {key: value.t().contiguous().t() for key, value in tensors_in("base").items()}  # views, as .bin files allow
    for path in Path("base").glob("model*"):
        path.unlink()
    torch.save(state, "base/pytorch_model.bin")
    export("adapter", "out", "--base", "base")
    torch.testing.assert_close(logits(load("out")), logits(trained))


def test_the_tokenizer_that_trained_is_served_with_a_template_and_a_stop_at_its_end_token():
    save_adapter(load(saved_base()), ATTENTION)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.eos_token = "<s>"
    tokenizer.save_pretrained("adapter")
    assert codes(export("adapter", "out")) >= {"lost-template", "lost-stop-token"}
    served = tiny.transformers.AutoTokenizer.from_pretrained("out")
    assert served.eos_token == "<s>" and served.apply_chat_template([{"content": "hi"}], tokenize=False) == "hi"
    assert load("out").generation_config.eos_token_id == [1, 2]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (dict(init_lora_weights="astra"), "'astra' may have changed the base"),
        (dict(target_modules=".*q_proj", layers_to_transform=[0]), "peft refuses"),
        (dict(base_model_name_or_path=[5]), "is not there"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(edit, message):
    save_adapter(load(saved_base()), ATTENTION)
    edit_json("adapter/adapter_config.json", **edit)
    with pytest.raises(FreezeError, match=message):
        export("adapter", "out")


def test_a_stray_file_does_not_hide_the_bases_tokenizer_or_processor():
    save_adapter(load(saved_base()), ATTENTION)
    for name in ("adapter/vocab_notes.txt", "adapter/preprocessor_config.json", "base/processor_config.json"):
        Path(name).write_text("{}")
    export("adapter", "out")
    assert all(Path("out", name).exists() for name in ("tokenizer.json", "processor_config.json"))


def test_new_trainable_tokens_are_all_that_a_tied_model_needs_and_not_an_untied_one():
    def with_two_tokens(tied):
        base = load(saved_base(f"base-{tied}", tie_word_embeddings=tied))
        base.resize_token_embeddings(tiny.VOCAB + 2)
        config = dict(**ATTENTION, trainable_token_indices=[tiny.VOCAB, tiny.VOCAB + 1])
        return save_adapter(base, config, save_embedding_layers=False)

    trained = with_two_tokens(tied=True)
    export("adapter", "out")
    torch.testing.assert_close(logits(load("out")), logits(trained))
    with_two_tokens(tied=False)
    with pytest.raises(FreezeError, match="lm_head.weight.*added rows are lost"):
        export("adapter", "refused")


def test_added_tokens_whose_rows_were_not_saved_are_refused_with_no_record():
    base, tokenizer = load(saved_base()), tiny.byte_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    base.resize_token_embeddings(len(tokenizer))
    save_adapter(base, ATTENTION, save_embedding_layers=False)
    tokenizer.save_pretrained("adapter")
    with pytest.raises(FreezeError, match="has 97 tokens.*added rows are lost"):
        export("adapter", "out")


def test_a_vocabulary_that_was_cut_needs_no_saved_rows():
    base = load(saved_base())
    base.resize_token_embeddings(tiny.VOCAB - 2)
    run = tiny.train(tiny.with_lora(base), FreezeTopN(0))
    run.save_model()
    rewrite(lambda saved: {key: saved[key] for key in saved if "lora_" in key}, "out/adapter_model.safetensors")
    edit_json("out/hf_freeze.json", digests={}, stamps={})
    export("out", "whole")
    torch.testing.assert_close(logits(load("whole")), logits(run.model))


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_rows_that_a_script_set_by_hand_are_missed_and_the_fix_works(name):
    def edited():
        model = load("base")
        model.get_parameter(name).data[-2] = 0.5
        return model

    saved_base()
    run = tiny.train(tiny.with_lora(edited()), FreezeTopN(0))
    run.save_model()
    with pytest.raises(FreezeError, match=f"other rows in {name}"):
        export("out", "whole")
    edited().save_pretrained("edited")
    export("out", "whole", "--base", "edited")
    torch.testing.assert_close(logits(load("whole")), logits(run.model))
