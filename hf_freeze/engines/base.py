"""One process and DDP, and with them the interface that the other engines fill in."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..config.settings import RunSettings
from ..config.sources import SettingsAndFindings
from ..findings import Finding


@dataclass(frozen=True)
class ModelParts:
    """The pieces of a model that an engine treats specially."""

    model: nn.Module
    layers: list[nn.Module]  # with any wrappers around them
    expert_blocks: list[nn.Module]


class Engine:
    shards_weights = False  # each rank holds a different part of every weight
    casts_weights = False  # all to one dtype; its own optimizer keeps an fp32 copy of what trains
    resumes_by_itself = False  # once it is built, from files of its own
    may_save_nothing = False  # in some set-ups save_model() returns without having written
    why_one_dtype: str | None = None  # what keeps frozen weights from having another dtype than trainable ones
    why_not_slim: str | None = None
    why_not_streamed: str | None = None  # its name, and what it offers instead
    verb = "optimizes"

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator

    @property
    def name(self) -> str:
        return "DDP" if self.accelerator.num_processes > 1 else "one process"

    @property
    def fixes_what_trains(self) -> bool:
        """Whether the trainable weights and their dtypes must stay as they were when it was built."""
        return self.resumes_by_itself or bool(self.accelerator.num_processes > 1)

    def describe(self, settings: RunSettings) -> SettingsAndFindings:
        """Add its own settings, as they are in effect."""
        precision = self.accelerator.mixed_precision
        return settings.with_arguments(**{precision: True} if precision in ("bf16", "fp16") else {}), []

    def prepare(self, parts: ModelParts) -> list[Finding]:
        """After the freeze and before the engine is built."""
        return []

    def adjust_optimizer(self, optimizer: Any) -> None:
        """Once Trainer has made its optimizer, and before the engine takes it."""

    def before_optimizer_load(self, optimizer: Any) -> None:
        """On resume, before Trainer loads the optimizer's state."""

    def optimized(self, wrapped: nn.Module, optimizer: Any) -> list[torch.Tensor]:
        """The weights for which the built engine keeps gradients, masters or optimizer state."""
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        # A plain optimizer passes over a weight with no gradient.
        held = [weight for weight in held if self.resumes_by_itself or weight.requires_grad]
        if isinstance(wrapped, DistributedDataParallel):
            buckets = wrapped.reducer._get_zeros_like_grad_buckets()
            held += [weight for bucket in buckets for weight in bucket.parameters()]
        return held

    def inspect(self, wrapped: nn.Module, parts: ModelParts) -> list[Finding]:
        """Other ways in which the built engine would waste the freeze."""
        return []

    def backward_ends_at(self, layer: nn.Module) -> AbstractContextManager[None]:
        """For the length of the run, once the engine is built."""
        return nullcontext()

    def checkpoint_overrides(self, wrapped: nn.Module) -> dict[str, Any]:
        """DDP's search for unused weights cannot see into a reentrant one, and finds them "marked as ready twice"."""
        searches = isinstance(wrapped, DistributedDataParallel) and wrapped.find_unused_parameters
        return {"use_reentrant": False} if searches else {}

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        """Whether ranks fall out of step when a trainable weight gets no gradient on one of them."""
        return isinstance(wrapped, DistributedDataParallel) and not wrapped.find_unused_parameters

    def reshard(self, model: nn.Module) -> None:
        """Let go of any weights that an evaluation has left gathered."""

    def writes_later(self, path: Path) -> bool:
        """Whether this file of a checkpoint may still be on its way when the save returns."""
        return False

    def gathering_without(self, wrapped: Any, leave_out: Collection[str]) -> AbstractContextManager[None]:
        """Around a save that does not need these weights."""
        return nullcontext()

    def saving_checkpoint(self, wrapped: Any) -> AbstractContextManager[None]:
        """Around every checkpoint."""
        return nullcontext()

    def saving_slim(self, wrapped: Any, frozen: Collection[str], folder: Path) -> AbstractContextManager[None]:
        """Around a checkpoint: keep the frozen weights out of its own files."""
        return nullcontext()

    def load_slim(self, wrapped: Any, folder: Path, load_as_usual: Callable[[], None]) -> None:
        """Load its own files from such a checkpoint."""
        load_as_usual()
