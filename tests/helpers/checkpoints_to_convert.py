"""Tiny checkpoints that from_pretrained has to convert: mixtures, a cast, FP8, MXFP4 and NF4."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hf_freeze
from helpers import tiny
from hf_freeze.storage.weight_sources import SourceFile

DEEPSEEK = dict(num_key_value_heads=4, moe_intermediate_size=16, n_routed_experts=4, num_experts_per_tok=2, n_group=1)
DEEPSEEK |= dict(topk_group=1, first_k_dense_replace=1, kv_lora_rank=16, q_lora_rank=16)
DEEPSEEK |= dict(qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8)
GPT_OSS = dict(head_dim=8, intermediate_size=64, num_local_experts=4, num_experts_per_tok=2)
MODELS = {
    "mixtral": ("mixtral", {}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "gpt_oss": ("gpt_oss", GPT_OSS),  # in MXFP4, as it is published
    "cast": ("mixtral", {}),
    "fp8": ("qwen3_moe", {}),
    "nf4": ("llama", {}),
}
_BLOCK = 8


def saved(form, folder="base", **changes):
    """Save a tiny checkpoint of one of MODELS' forms, and return a function that loads it, lazily or not."""
    kind, sizes = MODELS[form]
    tiny.saved_model(folder, kind, **{**sizes, **changes})
    options = dict(dtype=torch.float32)
    if form == "cast":
        tiny.model(kind, **changes).bfloat16().save_pretrained(folder)
    if form == "fp8":
        _rewrite(folder, _as_fp8, {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]})
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    if form == "gpt_oss":
        _rewrite(folder, _as_mxfp4, {"quant_method": "mxfp4"})
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    if form == "nf4":
        pytest.importorskip("bitsandbytes")
        in_4_bits = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        quantization = transformers.BitsAndBytesConfig(**in_4_bits, llm_int8_skip_modules=["lm_head", "model.layers.3"])
        _from_pretrained(folder, quantization_config=quantization, device_map="cpu", **options).save_pretrained(folder)

    def load(lazily=True):
        if not lazily:
            return _from_pretrained(folder, **options)
        with hf_freeze.lazy_weights():
            return _from_pretrained(folder, **options)

    return load


def _from_pretrained(folder, **options):
    return tiny.with_one_kernel(transformers.AutoModelForCausalLM.from_pretrained(folder, **options))


def _rewrite(folder, pack, quantization):
    """Replace each tensor of a checkpoint by those that `pack` returns, and put `quantization` in its config."""
    path, config_path = Path(folder, "model.safetensors"), Path(folder, "config.json")
    packed = {}
    for key, tensor in load_file(path).items():
        packed |= pack(key, tensor.clone())
    path.unlink()
    save_file(packed, path, {"format": "pt"})
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"quantization_config": quantization}))


def _as_fp8(key, tensor):
    if not key.endswith("_proj.weight"):
        return {key: tensor}
    rows, columns = tensor.shape
    blocks = tensor.view(rows // _BLOCK, _BLOCK, columns // _BLOCK, _BLOCK)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return {key: (blocks / scales).view_as(tensor).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales[:, 0, :, 0]}


def _as_mxfp4(key, tensor):
    """Random codes, with scales that keep the values small."""
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: tensor}
    experts, inputs, outputs = tensor.shape
    chance, groups = torch.Generator().manual_seed(len(key) + sum(key.encode())), (experts, outputs, inputs // 32)
    return {
        f"{key}_blocks": torch.randint(256, (*groups, 16), generator=chance, dtype=torch.uint8),
        f"{key}_scales": torch.randint(119, 122, groups, generator=chance, dtype=torch.uint8),
    }


@contextmanager
def counting_reads():
    """Yields a list that gets the length of each read from a checkpoint's file."""
    lengths, read_into = [], SourceFile.read_into

    def counted(file, buffer, offset):
        lengths.append(len(buffer))
        read_into(file, buffer, offset)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SourceFile, "read_into", counted)
        yield lengths
