"""What gets frozen, what is said about it, and what is refused."""

import random

import pytest
import torch
from torch import nn

from helpers import tiny
from helpers.models import llava
from hf_freeze import FreezeError, FreezeTopN, FreezeWarning, freeze
from hf_freeze.freezing.patterns import matching


def frozen_names(subject):
    return {name for name, weight in subject.named_parameters() if not weight.requires_grad}


def meta(kind="llama", **changes):
    with torch.device("meta"):
        return tiny.model(kind, **changes)


@pytest.mark.parametrize(
    ("n", "count"), [(3, 3), ("3", 3), (-2, 10), ("-2", 10), (0.5, 6), ("0.25", 3), (-12, 0), (12, 12)]
)
def test_the_forms_of_n(n, count):
    assert freeze(meta(num_hidden_layers=12), n).layers == tuple(range(count))


def test_zero_freezes_nothing_at_all():
    subject = meta()
    assert freeze(subject, 0).frozen_parameters == 0 and not frozen_names(subject)


def test_counts_and_report(capsys):
    subject = tiny.model(tie_word_embeddings=True)
    frozen = freeze(subject, 3)
    count = sum(weight.numel() for weight in subject.parameters() if not weight.requires_grad)
    assert (frozen.frozen_parameters, set(frozen.parameter_names)) == (count, frozen_names(subject))
    assert frozen.modules == ("model.embed_tokens", "lm_head")
    report = capsys.readouterr().err
    for part in ("layers 0-2 of 4", "trainable layers: 3", "tied to the embeddings: lm_head", f"{count:,} frozen"):
        assert part in report
    assert f"{count * 12 / 1024:.1f} KiB" in report


def test_patterns_match_whole_parts():
    subject = meta("qwen2_moe", num_hidden_layers=12)
    freeze(
        subject,
        0,
        also=["layers.1", "layers.5-6.self_attn", "*.mlp.experts"],
        keep="layers.11,layers.1.input_layernorm",
    )
    for name, weight in subject.named_parameters():
        chosen = name.startswith(("model.layers.1.", "model.layers.5.self_attn", "model.layers.6.self_attn"))
        kept = name.startswith(("model.layers.11.", "model.layers.1.input_layernorm"))
        assert weight.requires_grad != ((chosen or ".mlp.experts." in name) and not kept), name


def test_a_layer_index_means_the_decoders_and_not_the_towers():
    subject = llava()
    freeze(subject, 2, keep=["layers.1"])
    assert all(not weight.requires_grad for weight in subject.model.vision_tower.parameters())
    assert all(weight.requires_grad for weight in subject.model.language_model.layers[1].parameters())


def test_keep_never_thaws_what_the_user_froze():
    subject = tiny.by_hand(meta(), "embed_tokens", "layers.3")
    assert freeze(subject, 1, keep=["embed_tokens", "layers.3"]).layers == (0, 3)
    assert "model.embed_tokens.weight" in frozen_names(subject)


def test_what_peft_was_told_to_train_stays_trainable():
    subject = tiny.with_lora(tiny.model(), modules_to_save=["embed_tokens"])
    freeze(subject, 2)
    trainable = {name for name, weight in subject.named_parameters() if weight.requires_grad}
    assert any("modules_to_save" in name for name in trainable)
    assert not any("layers.1." in name or "base_layer" in name for name in trainable)


def test_a_quantized_base_is_counted_at_its_real_size():
    subject = tiny.model()
    expected = freeze(tiny.model(), 2).frozen_parameters
    projection = subject.model.layers[0].mlp.up_proj
    packed = nn.Parameter(torch.zeros(projection.weight.numel() // 2, 1, dtype=torch.uint8), requires_grad=False)
    packed.quant_state = type("QuantState", (), {"shape": projection.weight.shape})
    projection.weight = packed
    assert freeze(subject, 2).frozen_parameters == expected


def test_a_model_without_transformers_in_it():
    blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8) for _ in range(3)))
    subject = nn.Sequential(nn.Embedding(9, 8), blocks, nn.Linear(8, 9))
    assert freeze(subject, 1, layers_path="1").modules == ("0",)


def test_two_stacks_are_an_error_that_layers_path_settles():
    subject = nn.ModuleDict({"student": meta(), "teacher": meta()})
    with pytest.raises(FreezeError, match=r"layers_path.*'student.model.layers' \(4 layers\), 'teacher.model.layers'"):
        freeze(subject, 1)
    freeze(subject, 1, layers_path="teacher.model.layers")
    assert {name.partition(".")[0] for name in frozen_names(subject)} == {"teacher"}


@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (5, {}, "Cannot freeze 5 layers: model.layers has 4"),
        (-5, {}, "leave 5 layers trainable.*has 4"),
        (4, {"also": ["norm", "lm_head"]}, "Nothing is left to train"),
        (2, {"also": ["embed_token"]}, "matches no parameter.*Did you mean 'embed_tokens'"),
        (2, {"keep": ["layers.7"]}, "keep pattern 'layers.7' matches no"),
        (2, {"keep": ["layers.3-1"]}, "backward range"),
        (2, {"keep": ["layers..1"]}, "empty part"),
        (2, {"also": [3]}, "names as text"),
        (2, {"layers_path": "model.layer"}, "Did you mean 'model.layers'"),
        (2, {"layers_path": "lm_head"}, "not a list of layers"),
        *((bad, {}, "freeze_top_layers.*cannot be") for bad in ("many", 1.5, -0.5, True, None, float("nan"), "")),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(n, options, message):
    subject = tiny.model()
    with pytest.raises(FreezeError, match=message):
        freeze(subject, n, **options)
    with pytest.raises(ValueError, match=message):
        tiny.train(subject, FreezeTopN(n, **options))
    assert not frozen_names(subject)


def test_a_resize_is_noticed_with_no_files_to_compare():
    subject = tiny.model()
    subject.resize_token_embeddings(tiny.VOCAB + 2)
    with pytest.warns(FreezeWarning, match="new tokens"):
        freeze(subject, 1)


def test_patterns_agree_with_a_plain_search():
    chance = random.Random(0)
    words = ["layers", "mlp", "experts", "1", "10", "11", "2", "w1"]
    for _ in range(300):
        names = {".".join(["m", *chance.choices(words, k=chance.randint(1, 5))]) for _ in range(12)}
        low, high = sorted(chance.sample(range(12), 2))
        head = ".".join(chance.choices(words, k=chance.randint(1, 2)))
        expected = {n for n in names if any(f".{head}.{index}." in f".{n}." for index in range(low, high + 1))}
        if expected:
            assert matching(f"{head}.{low}-{high}", names, "stack", "also") == expected
        else:
            with pytest.raises(FreezeError):
                matching(f"{head}.{low}-{high}", names, "stack", "also")
