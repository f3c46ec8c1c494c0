"""One process and DDP, and with them the interface that the other engines fill in."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..findings import Finding


@dataclass(frozen=True)
class Parts:
    """The pieces of a model that an engine treats specially."""

    model: nn.Module
    layers: list[nn.Module]  # with any wrappers around them
    expert_blocks: list[nn.Module]


class Engine:
    shards_weights = False  # each rank holds a different part of every weight
    fp32_masters = False  # the engine keeps an fp32 copy of what it trains
    can_narrow_frozen = True  # frozen weights may have another dtype than trainable ones
    verb = "optimizes"

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator

    @property
    def name(self) -> str:
        return "DDP" if self.accelerator.num_processes > 1 else "one process"

    def prepare(self, parts: Parts) -> list[Finding]:
        """After the freeze and before the engine is built."""
        return []

    def adjust_optimizer(self, optimizer: Any) -> None:
        """Once Trainer has made its optimizer, and before the engine takes it."""

    def before_optimizer_load(self, optimizer: Any) -> None:
        """On resume, before Trainer loads the optimizer's state."""

    def optimized(self, wrapped: nn.Module, optimizer: Any) -> list[torch.Tensor]:
        """The weights for which the built engine keeps gradients, masters or optimizer state."""
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        if isinstance(wrapped, DistributedDataParallel):
            buckets = wrapped.reducer._get_zeros_like_grad_buckets()
            held += [weight for bucket in buckets for weight in bucket.parameters()]
        return held

    def inspect(self, wrapped: nn.Module, parts: Parts) -> list[Finding]:
        """Other ways in which the built engine would waste the freeze."""
        return []

    def backward_ends_at(self, layer: nn.Module) -> AbstractContextManager[None]:
        """For the length of the run, once the engine is built."""
        return nullcontext()

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        """Whether ranks fall out of step when a trainable weight gets no gradient on one of them."""
        return isinstance(wrapped, DistributedDataParallel) and not wrapped.find_unused_parameters
