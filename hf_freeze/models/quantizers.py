"""What a model's config says of its quantizer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# By quantizer, the class of transformers that takes dequantize=True.
UNPACKING_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def own_quantization(config: "PretrainedConfig") -> Mapping[str, Any] | None:
    """Return the quantization_config of a model, or of its language model, as a dict. None if it has none."""
    for holder in (config, config.get_text_config(decoder=True)):
        own = getattr(holder, "quantization_config", None)
        if own:
            return own if isinstance(own, Mapping) else own.to_dict()
    return None


def method_of(quantization: Mapping[str, Any]) -> str:
    """Return the quantizer's name in lower case, such as "awq"."""
    method = quantization.get("quant_method") or "bitsandbytes"
    return str(getattr(method, "value", method)).lower()  # it may be an enum


def is_unpacked_for_training(quantization: Mapping[str, Any] | None) -> bool:
    """Whether such a checkpoint is loaded with dequantize=True, as TRL does, and so is packed only in its files."""
    return quantization is not None and method_of(quantization) in UNPACKING_CONFIGS
