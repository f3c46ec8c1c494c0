"""What the record says of the base model: its name, and digests of a few values by which it can be known again."""

from typing import Any, TypeVar

import torch
import xxhash
from torch import nn

from ..engines.tensors import is_sharded_in_order, local_part
from ..models.adapters import belongs_to_adapter, has_adapters, name_after_merge
from ..models.lazy_weight import is_lazy
from ..models.tree import parameters_by_name, pretrained_models

T = TypeVar("T")
SAMPLE_LENGTH = 32  # the first elements of a weight
_MOST_SAMPLES = 64
_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def describe_base(model: nn.Module, has_first_elements: bool) -> dict[str, Any]:
    """Return the record's entry on the base of a model that trains.

    Only an adapter's base is sampled, since any other save holds its frozen weights. `has_first_elements` says that
    this rank has the start of every weight.
    """
    inner = next(iter(pretrained_models(model).values()), None)
    if inner is None:
        return {}
    is_sampled = has_adapters(model) and has_first_elements
    return {
        "name": str(inner.name_or_path),
        "revision": getattr(inner.config, "_commit_hash", None),
        "is_quantized": getattr(inner.config, "quantization_config", None) is not None,
        "samples": _samples(model) if is_sampled else {},
    }


def _samples(model: nn.Module) -> dict[str, str]:
    """Sample frozen weights from all through the model, by their names in the base."""
    weights = {
        name_after_merge(name): weight
        for name, weight in parameters_by_name(model).items()
        if not belongs_to_adapter(model, name) and _has_plain_values(weight)
    }
    starts = {name: local_part(weights[name])[:SAMPLE_LENGTH] for name in evenly_picked(list(weights))}
    return {name: digest_of(start) for name, start in starts.items() if len(start) == SAMPLE_LENGTH}


def _has_plain_values(weight: nn.Parameter) -> bool:
    """Whether a weight is frozen, at hand, and not packed."""
    is_packed = weight.dtype not in _PLAIN_DTYPES or hasattr(weight, "quant_state")
    is_at_hand = not (is_lazy(weight) or weight.is_meta) and is_sharded_in_order(weight)
    return is_at_hand and not is_packed and not weight.requires_grad and weight.is_contiguous()


def evenly_picked(items: list[T], most: int = _MOST_SAMPLES) -> list[T]:
    """Return at most so many of the items, spread over the list."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def digest_of(values: torch.Tensor) -> str:
    """Return a digest of some values, whichever dtype holds them."""
    return xxhash.xxh3_64_hexdigest(values.detach().to("cpu", torch.float32).numpy().tobytes())


def roundings_of(values: torch.Tensor) -> list[torch.Tensor]:
    """Return what a run may have made of stored values: they themselves, or they in either 16-bit dtype."""
    return [values.to(dtype).float() for dtype in _PLAIN_DTYPES]
