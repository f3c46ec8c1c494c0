"""DeepSpeed, ZeRO stages 0 to 3. Its private attributes are touched here and in tensors.py only."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config.settings import RunSettings, lookup, truth
from ..config.sources import SettingsAndFindings, with_config
from ..findings import Finding, FreezeError
from ..models.patching import around, replaced
from ..versions import older_than
from . import ranks
from .base import Engine, ModelParts
from .tensors import gathered

_NOTHING_TO_CONSOLIDATE = (
    "This is a slim checkpoint: DeepSpeed's shards lack the frozen weights. The whole model is already in this "
    "folder, so load it with from_pretrained()."
)


def mark_leaves(blocks: Iterable[nn.Module]) -> None:
    """ZeRO-3 gathers a leaf whole, so ranks that route to different experts still issue the same collectives."""
    for block in blocks if "deepspeed" in sys.modules else ():
        block._z3_leaf = True  # DeepSpeed has no call for one module before 0.16


class DeepSpeed(Engine):
    casts_weights = resumes_by_itself = True
    why_not_streamed = "DeepSpeed, which places the weights itself. Use ZeRO-3's offload_param in its place."

    def __init__(self, accelerator: Any) -> None:
        super().__init__(accelerator)
        self.config: dict[str, Any] = accelerator.state.deepspeed_plugin.deepspeed_config
        self.stage = RunSettings(deepspeed=self.config).zero_stage
        self.shards_weights = self.stage == 3
        self.verb = "partitions" if self.stage else "optimizes"

    @property
    def name(self) -> str:
        return f"ZeRO-{self.stage}" if self.stage else "DeepSpeed"

    def describe(self, settings: RunSettings) -> SettingsAndFindings:
        try:
            # The file has the line numbers and the duplicate keys; the engine's dict has the values in effect.
            path = str(settings.argument("deepspeed") or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"))
            settings, findings = with_config(settings, path if os.path.isfile(path) else self.config)
        except FreezeError:
            findings = []
        return replace(settings, deepspeed=self.config), findings

    def checkpoint_overrides(self, wrapped: nn.Module) -> dict[str, Any]:
        """An older ZeRO-3 empties a recomputed frozen weight before torch compares shapes, and refills it for use."""
        return {"determinism_check": "none"} if self.stage == 3 and older_than("deepspeed", "0.20") else {}

    def prepare(self, parts: ModelParts) -> list[Finding]:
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

    def writes_later(self, path: Path) -> bool:
        return path.parent.name.startswith("global_step") and truth(lookup(self.config, "checkpoint.writer.decoupled"))

    def gathering_without(self, wrapped: Any, leave_out: Collection[str]) -> AbstractContextManager[None]:
        # DeepSpeed's own exclusion gathers everything, and drops all that is frozen.
        def gather(*_: Any, **__: Any) -> dict[str, torch.Tensor] | None:
            copies: dict[int, torch.Tensor] = {}
            state = {}
            for name, tensor in wrapped.module.state_dict(keep_vars=True).items():
                if name not in leave_out:
                    if id(tensor) not in copies:
                        with gathered(tensor):
                            copies[id(tensor)] = tensor.detach().to("cpu", copy=True) if ranks.rank() == 0 else tensor
                    state[name] = copies[id(tensor)]
            return state if ranks.rank() == 0 else None

        return replaced(wrapped, "_zero3_consolidated_16bit_state_dict", gather)

    def saving_checkpoint(self, wrapped: Any) -> AbstractContextManager[None]:
        # Only from stage 2 on does DeepSpeed save the frozen weights where zero_to_fp32 looks for them.
        def as_in_stage_2(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with replaced(wrapped, "zero_optimization_partition_gradients", lambda: True):
                return save(*args, **kwargs)

        return around(wrapped, "_save_checkpoint", as_in_stage_2) if self.stage == 1 else nullcontext()

    @contextmanager
    def saving_slim(self, wrapped: Any, frozen: Collection[str], folder: Path) -> Iterator[None]:
        # Its own exclusion misses the other names of a tied weight.
        def without_frozen(state_dict: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
            return {name: value for name, value in state_dict(*args, **kwargs).items() if name not in frozen}

        def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(*args, **{**kwargs, "exclude_frozen_parameters": True})

        with around(wrapped, "module_state_dict", without_frozen), around(wrapped, "save_checkpoint", save):
            yield
        if self.accelerator.is_local_main_process:
            # zero_to_fp32 would write a model without its frozen weights. It cannot start without `latest`.
            (folder / "latest").unlink(missing_ok=True)
            for script in folder.glob("zero_to_*.py"):
                script.write_text(f"raise SystemExit({_NOTHING_TO_CONSOLIDATE!r})\n")

    def load_slim(self, wrapped: Any, folder: Path, load_as_usual: Callable[[], None]) -> None:
        tags = (path for path in folder.glob("global_step*") if path.name[-1].isdecimal())
        tag = max(tags, key=lambda path: (len(path.name), path.name), default=None)
        if tag is None:
            load_as_usual()
        elif wrapped.load_checkpoint(str(folder), tag=tag.name, load_module_strict=False)[0] is None:
            raise FreezeError(f"DeepSpeed could not load {tag}. Resume with as many processes as saved it.")
