"""The `Engine` interface, whose default methods are those for one process and for DDP."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..config.settings import RunSettings
from ..config.sources import SettingsAndFindings
from ..config.stepping import Stepping
from ..findings import Finding

if TYPE_CHECKING:
    from accelerate import Accelerator


@dataclass(frozen=True)
class ModelParts:
    """The pieces of a model that an engine treats specially."""

    model: nn.Module
    layers: list[nn.Module]  # with any wrappers around them
    expert_blocks: list[nn.Module]


class Engine:
    """A single process or DDP, and the base class of the other engines.

    In its methods, `wrapped` is the model inside the engine's wrapper, which Trainer calls `model_wrapped`.
    """

    shards_weights = False  # each rank has a different part of every weight
    casts_weights = False  # it casts all weights to one dtype, and its optimizer keeps an fp32 copy of what trains
    resumes_by_itself = False  # once it is built, it loads a checkpoint from files of its own
    saves_adapter_alone = False  # those files hold nothing of an adapter's base, not even what trains
    may_save_nothing = False  # in some set-ups save_model() returns without having written

    # Text for messages. Each `why_` is None where the engine supports the feature.
    why_one_dtype: str | None = None  # what keeps frozen weights from having another dtype than trainable ones
    why_not_slim: str | None = None  # why its checkpoints cannot leave the frozen weights out
    why_not_streamed: str | None = None  # the engine's name, and what it offers in place of streaming
    verb = "optimizes"  # as in "DDP optimizes 2 B of 7 B parameters"

    def __init__(self, accelerator: "Accelerator") -> None:
        self.accelerator = accelerator

    @property
    def name(self) -> str:
        """The engine's name in messages."""
        return "DDP" if self.accelerator.num_processes > 1 else "one process"

    @property
    def needs_fixed_trainable_set(self) -> bool:
        """Whether the trainable weights and their dtypes must stay as they were when it was built."""
        return self.resumes_by_itself or bool(self.accelerator.num_processes > 1)

    @classmethod
    def can_step_in_parts(cls, stepping: Stepping) -> bool:
        """Whether an optimizer of this kind can be given a part of the weights at a time."""
        return stepping in (Stepping.ELEMENTS, Stepping.WEIGHTS)

    def describe(self, settings: RunSettings) -> SettingsAndFindings:
        """Return `settings` with the engine's own as they are in effect, and any findings from reading them."""
        precision = self.accelerator.mixed_precision
        arguments = {}
        if precision in ("bf16", "fp16"):
            arguments[precision] = True
        return settings.with_arguments(**arguments), []

    def prepare(self, parts: ModelParts) -> list[Finding]:
        """Correct the engine's settings for the frozen model, before the engine is built. Return what to report."""
        return []

    def adjust_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Edit the optimizer that Trainer has made, before the engine takes it."""

    def before_optimizer_load(self, optimizer: torch.optim.Optimizer) -> None:
        """On resume, get the optimizer ready for Trainer to load its state."""

    def optimized(self, wrapped: nn.Module, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """The weights for which the built engine keeps gradients, masters or optimizer state."""
        weights = []
        for group in optimizer.param_groups:
            weights.extend(group["params"])
        if not self.resumes_by_itself:
            # A plain optimizer keeps nothing for a weight with no gradient.
            weights = [weight for weight in weights if weight.requires_grad]
        if isinstance(wrapped, DistributedDataParallel):
            for bucket in wrapped.reducer._get_zeros_like_grad_buckets():
                weights.extend(bucket.parameters())
        return weights

    def inspect(self, wrapped: nn.Module, parts: ModelParts) -> list[Finding]:
        """Find ways in which the built engine would waste the freeze, other than by optimizing frozen weights."""
        return []

    def backward_ends_at(self, layer: nn.Module) -> AbstractContextManager[None]:
        """A context, for the whole run, in which the built engine fetches no layer below this one in backward."""
        return nullcontext()

    def checkpoint_overrides(self, wrapped: nn.Module) -> dict[str, Any]:
        """The keyword arguments to force on torch's gradient checkpointing under this engine."""
        # DDP's search for unused weights cannot see into a reentrant checkpoint: they are "marked as ready twice".
        if isinstance(wrapped, DistributedDataParallel) and wrapped.find_unused_parameters:
            return {"use_reentrant": False}
        return {}

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        """Whether ranks fall out of step when a trainable weight gets no gradient on one of them."""
        return isinstance(wrapped, DistributedDataParallel) and not wrapped.find_unused_parameters

    def why_not_reduced_later(self, wrapped: nn.Module) -> str | None:
        """What keeps this run from using `reducing_afterwards`, or None."""
        if isinstance(wrapped, DistributedDataParallel) and wrapped.static_graph:
            return "DDP has a static graph"
        if getattr(self.accelerator, "has_lomo_optimizer", False):
            return "LOMO updates the weights during backward"
        return None

    @contextmanager
    def reducing_afterwards(self, wrapped: nn.Module) -> Iterator[None]:
        """A context for one micro-batch. If the ranks were to average their gradients in it, they do so at its end.

        A weight's gradient may then be added to several times. Other ranks need not use it.
        """
        if not (isinstance(wrapped, DistributedDataParallel) and wrapped.require_backward_grad_sync):
            yield
            return
        with wrapped.no_sync():
            yield
        # As after a forward pass of DDP's own. It reduces each gradient when a backward pass reaches the weight.
        link = _ReachWeights.apply(*(weight for weight in wrapped.parameters() if weight.requires_grad))
        wrapped.require_forward_param_sync = True
        wrapped.reducer.prepare_for_backward([link])
        link.backward()

    def reshard(self, model: nn.Module) -> None:
        """Free any weights that an evaluation has left gathered."""

    def writes_later(self, path: Path) -> bool:
        """Whether this file of a checkpoint may still be being written when the save returns."""
        return False

    def gathering_without(self, wrapped: nn.Module, leave_out: Collection[str]) -> AbstractContextManager[None]:
        """A context in which a save does not gather the weights named in `leave_out`."""
        return nullcontext()

    def save_shards_if_nothing_else(self, model: nn.Module, folder: Path) -> None:
        """Write the weights in the engine's own form, if save_model() writes none in this set-up. All ranks call it."""

    def saving_checkpoint(self, wrapped: nn.Module) -> AbstractContextManager[None]:
        """A context to enter around the save of every checkpoint."""
        return nullcontext()

    def saving_slim(self, wrapped: nn.Module, frozen: Collection[str], folder: Path) -> AbstractContextManager[None]:
        """A context in which the engine's own files in a checkpoint are written without the frozen weights."""
        return nullcontext()

    def load_slim(self, wrapped: nn.Module, folder: Path, load_as_usual: Callable[[], None]) -> None:
        """Load the engine's own files from a checkpoint that was written under `saving_slim`."""
        load_as_usual()


class _ReachWeights(torch.autograd.Function):
    """A scalar whose backward reaches each weight, and leaves its gradient as it is."""

    @staticmethod
    def forward(ctx: Any, *weights: torch.Tensor) -> torch.Tensor:
        ctx.weights = weights
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return zeros that take no memory. A weight with no gradient gets none, or weight decay would move it."""
        return tuple(None if weight.grad is None else weight.new_zeros(()).expand_as(weight) for weight in ctx.weights)
