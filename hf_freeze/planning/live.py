"""Planning for a model that is already loaded, through a twin on the meta device."""

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..config.options import FreezeOptions
from ..engines.tensors import full_shape
from ..freezing.selection import Selector
from ..models.torch_internals import clear_forward_hooks
from .estimate import Estimator


def estimator_for(model: nn.Module, request: FreezeOptions, seq_len: int, thawed: set[int]) -> Estimator:
    """`thawed` holds the ids of weights that we froze already, which must count as trainable."""
    stand_ins: dict[int, Any] = {}
    for buffer in model.buffers():
        stand_ins[id(buffer)] = torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")
    for weight in model.parameters():
        empty = torch.empty(full_shape(weight), dtype=weight.dtype, device="meta")
        stand_ins[id(weight)] = nn.Parameter(empty, requires_grad=weight.requires_grad or id(weight) in thawed)
    twin = copy.deepcopy(model, stand_ins)
    for module in twin.modules():
        # Hooks, and a forward that was set on the instance, may still act on the real model.
        clear_forward_hooks(module)
        vars(module).pop("forward", None)
        # A flash kernel cannot be traced, and holds what SDPA does.
        if "flash" in str(getattr(getattr(module, "config", None), "_attn_implementation", "")):
            module.config._attn_implementation = "sdpa"
    return Estimator(twin, Selector(twin, request), seq_len)


def sequence_lengths(dataset: Any, most: int | None = None) -> list[int]:
    """Of a tokenized data set, or of `most` samples spread over it. Empty if unknown: a stream is never read."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return []
    lengths = []
    with _random_state_kept():
        for index in range(0, len(dataset), max(1, len(dataset) // most) if most else 1):
            sample = dataset[index]
            ids = sample.get("input_ids") if isinstance(sample, Mapping) else None
            if ids is None:
                return []
            lengths.append(ids.shape[-1] if hasattr(ids, "shape") else len(ids))
    return lengths


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Reading a data set that augments its samples must not change the run."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
