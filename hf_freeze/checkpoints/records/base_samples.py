"""What the record says of the base model: its name, and digests of a few values by which it can be known again."""

from typing import TypeVar

import torch
import xxhash
from torch import nn

from ...engines.tensors import is_dtensor, is_sharded_in_order, is_zero3, local_part
from ...models.adapters import belongs_to_adapter, name_after_merge
from ...models.lazy_weight import is_lazy
from ...models.tree import parameters_by_name, token_embedding

T = TypeVar("T")
SAMPLE_LENGTH = 32  # the first elements of a weight
COLUMN = "[:, 0]"  # after a name, for a sample that is the first element of each row
_MOST_SAMPLES = 64
_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def samples_of_weights(model: nn.Module, only_frozen: bool = False) -> dict[str, str]:
    """Sample the base's weights from all through a model, by their names in the base."""
    weights = {
        name_after_merge(name): weight
        for name, weight in parameters_by_name(model).items()
        if not belongs_to_adapter(model, name)
        and _has_plain_values(weight)
        and not (only_frozen and weight.requires_grad)
    }
    starts = {name: local_part(weights[name])[:SAMPLE_LENGTH] for name in evenly_picked(list(weights))}
    return {name: digest_of(start) for name, start in starts.items() if len(start) == SAMPLE_LENGTH}


def first_columns(model: nn.Module) -> dict[str, str]:
    """Sample every row of a frozen embedding and head, since scripts set the rows of some tokens by hand."""
    ends = [getattr(end, "weight", None) for end in (token_embedding(model), model.get_output_embeddings())]
    columns = {}
    for name, weight in parameters_by_name(model).items():
        is_frozen_end = any(weight is end for end in ends) and not weight.requires_grad
        is_whole = not (is_zero3(weight) or is_dtensor(weight))
        if is_frozen_end and is_whole and weight.ndim == 2 and _has_plain_values(weight):
            columns[name_after_merge(name) + COLUMN] = digest_of(weight.detach()[:, 0])
    return columns


def _has_plain_values(weight: nn.Parameter) -> bool:
    """Whether a weight is at hand, and not packed."""
    is_packed = weight.dtype not in _PLAIN_DTYPES or hasattr(weight, "quant_state")
    is_at_hand = not (is_lazy(weight) or weight.is_meta) and is_sharded_in_order(weight)
    return is_at_hand and not is_packed and weight.is_contiguous()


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
