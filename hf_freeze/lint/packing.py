"""Whether a model keeps apart the samples that are packed into one row."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from ..models.meta import attention_of
from ..models.tree import text_config

FULL_MASK = "a mask for each pair of positions"  # counts as a key of the batch; it has the boundaries itself


class Leak(NamedTuple):
    """How a packed sample sees the one before it, and what would end that."""

    cause: str
    cure: str


def leak_between_samples(model: Any, batch_keys: Collection[str], fills_cache: bool) -> Leak | None:
    """Return how a transformers model lets packed samples see each other, given batches with these keys, or None."""
    config, decoder = text_config(model), model.get_decoder() if hasattr(model, "get_decoder") else model
    is_linear = "linear_attention" in (getattr(config, "layer_types", None) or ())
    is_recurrent = is_linear or any(isinstance(module, nn.Conv1d) for module in decoder.modules())
    # Only their CUDA kernels can start afresh within a row.
    if is_recurrent and not ("seq_idx" in batch_keys and model.device.type == "cuda"):
        cure = "Do not pack, unless this model's CUDA kernels take the boundaries: return_seq_idx=True gives those."
        return Leak("its recurrent or convolutional layers carry their state across", cure)
    if FULL_MASK in batch_keys:
        return None
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        return Leak("it takes no position_ids", "Do not pack.")
    if "flash" in (attention_of(config) or ""):
        return None
    if "attention_mask" in batch_keys:
        return Leak("the attention_mask hides their boundaries", "Leave the attention_mask out of the batch.")
    if fills_cache:
        return Leak("the key-value cache hides their boundaries", "Set model.config.use_cache = False.")
    return None
