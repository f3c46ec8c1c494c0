"""Which weights a quantizer packs, and into how many bytes an element."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ...config.model_loading import Loading
from ...config.values import lookup, number
from ...models.adapters import belongs_to_adapter
from ...models.quantizers import method_of, own_quantization
from ...models.tree import modules_by_path, parameters_by_name

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_SKIP_LISTS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore")
# bitsandbytes keeps a scale for each block, and can quantize the scales in turn.
_BLOCK = 64
_NESTED_BLOCK = 256


def quantization_config(config: "PretrainedConfig", loading: Loading | None = None) -> Mapping[str, Any] | None:
    """Return the quantization_config that the model is loaded with, as a dict. None if it is not quantized."""
    own = own_quantization(config)
    if own:
        return own  # it wins over the flags, as in from_pretrained
    if loading is None or loading.bits is None:
        return None
    return {
        "load_in_4bit": loading.bits <= 4,
        "load_in_8bit": loading.bits > 4,
        "bnb_4bit_use_double_quant": loading.double_quant,
    }


def can_stream(quantization: Mapping[str, Any] | None) -> bool:
    """Whether a model that stays quantized this way can be streamed."""
    return quantization is None or (
        method_of(quantization) == "bitsandbytes" and bool(quantization.get("load_in_4bit"))
    )


def packed_size(quantization: Mapping[str, Any]) -> float | None:
    """Return the bytes that one packed element takes, with its share of the scales. None for an unknown quantizer."""
    method = method_of(quantization)
    if method == "bitsandbytes" and quantization.get("load_in_4bit"):
        # Each block has an fp32 scale. Double quantization makes that one byte, plus an fp32 scale for 256 of them.
        scale_bytes = 1 + 4 / _NESTED_BLOCK if quantization.get("bnb_4bit_use_double_quant") else 4
        return 0.5 + scale_bytes / _BLOCK
    if method in ("bitsandbytes", "fp8", "fbgemm_fp8", "eetq"):
        return 1  # a scale for each row or large block adds under 0.5%
    if method == "mxfp4":
        return 0.5 + 1 / 32  # 4 bits, and a one-byte scale for every 32 elements
    if method in ("gptq", "awq", "compressed-tensors"):
        return _packed_size_in_groups(quantization)
    return None


def _packed_size_in_groups(quantization: Mapping[str, Any]) -> float | None:
    """Return `packed_size` for a quantizer whose config gives a number of bits and a group size."""
    scheme = quantization
    config_groups = quantization.get("config_groups")
    if isinstance(config_groups, Mapping):
        first_group = next(iter(config_groups.values()), None)
        scheme = lookup(first_group, "weights")
    bits = number(lookup(scheme, "bits") or lookup(scheme, "num_bits"))
    if not bits:
        return None
    item_size = bits / 8
    group_size = number(lookup(scheme, "group_size"))
    if group_size and group_size > 0:
        return item_size + (2 + item_size) / group_size  # each group has a 16-bit scale and a zero point
    return item_size


def packed_weights(model: nn.Module, quantization: Mapping[str, Any] | None, experts: set[str]) -> dict[str, float]:
    """Map the name of each weight that the quantizer would pack to its bytes per element.

    `model` is unquantized, on the meta device. `experts` are the names of its experts' weights.
    """
    if quantization is None:
        return {}
    item_size = packed_size(quantization)
    if item_size is None:
        return {}
    modules = modules_by_path(model)
    head = model.get_output_embeddings()
    skip_patterns = _skip_patterns(quantization)
    # bitsandbytes packs linear layers alone, so fused experts stay as they are.
    packs_experts = method_of(quantization) != "bitsandbytes"
    packed = {}
    for name, weight in parameters_by_name(model).items():
        owner = modules[name.rpartition(".")[0]]
        is_linear = isinstance(owner, (nn.Linear, Conv1D)) and weight.ndim == 2 and owner is not head
        is_packable_experts = packs_experts and weight.ndim == 3 and name in experts
        is_skipped = any(_has_all_pieces(name, pieces) for pieces in skip_patterns)
        if (is_linear or is_packable_experts) and not is_skipped and not belongs_to_adapter(model, name):
            packed[name] = item_size
    return packed


def _skip_patterns(quantization: Mapping[str, Any]) -> list[list[str]]:
    """Return the literal pieces of each module pattern that stays unquantized: "re:.*mlp.gate$" has "mlp.gate"."""
    patterns = []
    for key in _SKIP_LISTS:
        for entry in quantization.get(key) or ():
            between_wildcards = str(entry).removeprefix("re:").split("*")
            patterns.append([piece.strip(".$") for piece in between_wildcards])
    return patterns


def _has_all_pieces(name: str, pieces: list[str]) -> bool:
    """Whether each piece is in the dotted name, as whole components."""
    return all(f".{piece}." in f".{name}." for piece in pieces if piece)
