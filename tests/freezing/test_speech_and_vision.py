"""The freeze is what was asked for on models that take no tokens, and the report says only what is so."""

import itertools

import pytest
import torch
import transformers

from helpers import tiny
from hf_freeze import FreezeTopN, freeze


def speech(kind):
    sizes = dict(conv_dim=(16, 16), conv_stride=(4, 4), conv_kernel=(8, 8), num_conv_pos_embeddings=8, layerdrop=0.0)
    sizes |= dict(num_conv_pos_embedding_groups=2, mask_time_length=2)
    torch.manual_seed(0)
    return transformers.AutoModelForCTC.from_config(tiny.config(kind, **sizes))


def recordings():
    noise = torch.randn(8, 800, generator=torch.Generator().manual_seed(0))
    return [{"input_values": row, "labels": torch.tensor([3, 4, 5])} for row in noise]


@pytest.mark.parametrize(
    ("kind", "mode"),
    # WavLM's backward never ends under reentrant checkpointing, with or without us.
    [*itertools.product(["wav2vec2", "hubert", "unispeech-sat"], ["off", "reentrant"]), ("wavlm", "off")],
)
def test_backward_stops_in_the_wav2vec2_family(kind, mode, capsys):
    parts = ("feature_extractor", "feature_projection", "masked_spec_embed", "pos_conv_embed", "encoder.layer_norm")
    settings = dict(data=recordings(), use_cpu=True)  # CTC has no deterministic kernel on a GPU
    reference = tiny.train(tiny.by_hand(speech(kind), *parts, "encoder.layers.0", "encoder.layers.1"), **settings)
    run = tiny.train(speech(kind), FreezeTopN(2), **settings, **tiny.checkpointing(mode))
    tiny.assert_same_run(run, reference, 1e-6)
    report = capsys.readouterr().err
    assert "backward stopped at layer 2" in report and "tied" not in report


def test_the_cause_of_a_crossing_is_the_real_one(capsys):
    subject = tiny.model()
    subject.model.layers[0].register_forward_pre_hook(lambda _m, args: (args[0].detach().requires_grad_(), *args[1:]))
    tiny.train(subject, FreezeTopN(2))
    note = next(line for line in capsys.readouterr().err.splitlines() if "[backward]" in line)
    assert "a tensor before them that asks for a gradient" in note and "lm_head" not in note


def test_whispers_encoder_freezes_without_its_decoder():
    heads = dict(encoder_attention_heads=2, decoder_attention_heads=2, encoder_layers=4, decoder_layers=4)
    subject = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(d_model=32, **heads))
    assert all("encoder" in name for name in freeze(subject, 2, layers_path="model.encoder.layers").parameter_names)
    assert not subject.model.encoder.conv1.weight.requires_grad


def test_batch_norm_statistics_are_said_to_be_frozen(capsys):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1] * 3)
    freeze(transformers.ResNetForImageClassification(config), 2)
    assert "frozen too: the running statistics of 8" in capsys.readouterr().err
    freeze(tiny.model(), 2)
    assert "statistics" not in capsys.readouterr().err
