"""Which weights a quantizer packs, and into how many bytes an element."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..config.commands import Loading
from ..config.settings import lookup, number
from ..models.adapters import belongs_to_adapter
from ..models.tree import modules_by_path, parameters_by_name

_SKIP_LISTS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore")
_BLOCK, _NESTED_BLOCK = 64, 256  # bitsandbytes keeps a scale for each block, and can quantize the scales in turn


def described(config: Any, loading: Loading = Loading()) -> Mapping[str, Any] | None:  # noqa: B008
    """As a quantization_config. The model's own wins, as in from_pretrained; it may be its language model's."""
    for holder in (config, config.get_text_config(decoder=True)):
        if own := getattr(holder, "quantization_config", None):
            return own if isinstance(own, Mapping) else own.to_dict()
    if loading.bits is None:
        return None
    return {
        "load_in_4bit": loading.bits <= 4,
        "load_in_8bit": loading.bits > 4,
        "bnb_4bit_use_double_quant": loading.double_quant,
    }


def method_of(described: Mapping[str, Any]) -> str:
    method = described.get("quant_method") or "bitsandbytes"
    return str(getattr(method, "value", method)).lower()


def packed_size(described: Mapping[str, Any]) -> float | None:
    """With the scales. None for a quantizer that is not known."""
    method = method_of(described)
    if method == "bitsandbytes" and described.get("load_in_4bit"):
        return 0.5 + (1 + 4 / _NESTED_BLOCK if described.get("bnb_4bit_use_double_quant") else 4) / _BLOCK
    if method in ("bitsandbytes", "fp8", "fbgemm_fp8", "eetq"):
        return 1  # a scale for each row or large block adds under 0.5%
    if method == "mxfp4":
        return 0.5 + 1 / 32
    groups = described.get("config_groups")
    scheme = lookup(next(iter(groups.values()), None), "weights") if isinstance(groups, Mapping) else described
    bits, group = number(lookup(scheme, "bits") or lookup(scheme, "num_bits")), number(lookup(scheme, "group_size"))
    if method not in ("gptq", "awq", "compressed-tensors") or not bits:
        return None
    return bits / 8 + ((2 + bits / 8) / group if group and group > 0 else 0)  # a 16-bit scale and a zero point


def packed_weights(model: nn.Module, described: Mapping[str, Any] | None, experts: set[str]) -> dict[str, float]:
    """Of a model on the meta device. bitsandbytes packs linear layers alone, so fused experts stay as they are."""
    if described is None or (size := packed_size(described)) is None:
        return {}
    modules, head = modules_by_path(model), model.get_output_embeddings()
    listed = (str(entry).removeprefix("re:") for key in _SKIP_LISTS for entry in described.get(key) or ())
    skipped = [[piece.strip(".$") for piece in entry.split("*")] for entry in listed]
    packs_experts = method_of(described) != "bitsandbytes"

    def is_packed(name: str, weight: nn.Parameter) -> bool:
        owner = modules[name.rpartition(".")[0]]
        is_matrix = isinstance(owner, (nn.Linear, Conv1D)) and weight.ndim == 2 and owner is not head
        is_skipped = any(all(f".{piece}." in f".{name}." for piece in pieces if piece) for pieces in skipped)
        is_experts = packs_experts and weight.ndim == 3 and name in experts
        return (is_matrix or is_experts) and not is_skipped and not belongs_to_adapter(model, name)

    return {name: size for name, weight in parameters_by_name(model).items() if is_packed(name, weight)}
