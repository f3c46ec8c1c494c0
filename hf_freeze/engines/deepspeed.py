"""DeepSpeed, ZeRO stages 0 to 3. Its private attributes are touched here and in tensors.py only."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config.settings import RunSettings
from ..findings import Finding, FreezeError
from ..models.patching import around, replaced
from . import ranks
from .plain import Engine, Parts
from .tensors import whole

_NOTHING_TO_CONSOLIDATE = (
    "This is a slim checkpoint: DeepSpeed's shards lack the frozen weights. The whole model is already in this "
    "folder, so load it with from_pretrained()."
)


def mark_leaves(blocks: Iterable[nn.Module]) -> None:
    """ZeRO-3 gathers a leaf whole, so ranks that route to different experts still issue the same collectives."""
    from deepspeed.utils import set_z3_leaf_module

    for block in blocks:
        set_z3_leaf_module(block, True)


class DeepSpeed(Engine):
    fp32_masters = True
    can_narrow_frozen = False

    def __init__(self, accelerator: Any) -> None:
        super().__init__(accelerator)
        self.config: dict[str, Any] = accelerator.state.deepspeed_plugin.deepspeed_config
        self.stage = RunSettings(deepspeed=self.config).zero_stage
        self.shards_weights = self.stage == 3
        self.verb = "partitions" if self.stage else "optimizes"

    @property
    def name(self) -> str:
        return f"ZeRO-{self.stage}" if self.stage else "DeepSpeed"

    @property
    def saves_whole_weights(self) -> bool:
        return RunSettings(deepspeed=self.config).saves_whole_weights

    def prepare(self, parts: Parts) -> list[Finding]:
        if self.stage == 3:
            mark_leaves(parts.expert_blocks)
        return []

    def adjust_optimizer(self, optimizer: Any) -> None:
        # DeepSpeed drops an empty group by itself, and the scheduler then has one rate too many.
        groups = getattr(optimizer, "param_groups", [])  # a placeholder for DeepSpeed's own optimizer has none
        groups[:] = [group for group in groups if group["params"]]

    def optimized(self, wrapped: nn.Module, optimizer: Any) -> list[torch.Tensor]:
        inner = wrapped.optimizer
        for attribute in ("bit16_groups", "fp16_groups", "bf16_groups"):
            if hasattr(inner, attribute):
                return [weight for group in getattr(inner, attribute) for weight in group]
        if self.stage:
            raise AttributeError(f"{type(inner).__name__} has no bit16_groups, fp16_groups or bf16_groups")
        return super().optimized(wrapped, inner)

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        return self.stage < 3


def gathering_without(wrapped: Any, leave_out: Collection[str]) -> AbstractContextManager[None]:
    """Choose what a ZeRO-3 save gathers. DeepSpeed's own exclusion gathers everything, and drops all that is frozen."""

    def gather(*_: Any, **__: Any) -> dict[str, torch.Tensor] | None:
        copies: dict[int, torch.Tensor] = {}
        state = {}
        for name, tensor in wrapped.module.state_dict(keep_vars=True).items():
            if name not in leave_out:
                if id(tensor) not in copies:
                    with whole(tensor):
                        copies[id(tensor)] = tensor.detach().to("cpu", copy=True) if ranks.rank() == 0 else tensor
                state[name] = copies[id(tensor)]
        return state if ranks.rank() == 0 else None

    return replaced(wrapped, "_zero3_consolidated_16bit_state_dict", gather)


@contextmanager
def checkpointing_without(wrapped: Any, frozen: Collection[str]) -> Iterator[None]:
    """Keep DeepSpeed's second copy of the frozen weights out of a checkpoint, under all of a tied weight's names."""

    def without_frozen(state_dict: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: value for name, value in state_dict(*args, **kwargs).items() if name not in frozen}

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "exclude_frozen_parameters": True})

    with around(wrapped, "module_state_dict", without_frozen), around(wrapped, "save_checkpoint", save):
        yield


def disarm_consolidation(folder: Path) -> None:
    """zero_to_fp32 would write a model without its frozen weights. It cannot start without the `latest` file."""
    (folder / "latest").unlink(missing_ok=True)
    for script in folder.glob("zero_to_*.py"):
        script.write_text(f"raise SystemExit({_NOTHING_TO_CONSOLIDATE!r})\n")


def load_without_frozen(wrapped: Any, folder: Path) -> None:
    tag = max(folder.glob("global_step*"), key=lambda path: (len(path.name), path.name)).name
    if wrapped.load_checkpoint(str(folder), tag=tag, load_module_strict=False)[0] is None:
        raise FreezeError(f"DeepSpeed could not load {folder / tag}. Resume with as many processes as saved it.")
