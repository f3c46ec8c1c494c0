"""DeepSpeed, ZeRO stages 0 to 3. Its private attributes are touched here and in tensors.py only."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..config.settings import RunSettings
from ..config.sources import SettingsAndFindings, with_config
from ..config.values import lookup, truth
from ..findings import Finding, FreezeError
from ..models.patching import around
from ..versions import older_than
from . import ranks
from .base import Engine, ModelParts
from .tensors import gathered

if TYPE_CHECKING:
    from accelerate import Accelerator

_NOTHING_TO_CONSOLIDATE = (
    "This is a slim checkpoint: DeepSpeed's shards lack the frozen weights. The whole model is already in this "
    "folder, so load it with from_pretrained()."
)


def mark_zero3_leaves(blocks: Iterable[nn.Module]) -> None:
    """Make ZeRO-3 gather each of these blocks whole.

    Ranks that route to different experts then still issue the same collectives.
    """
    if "deepspeed" not in sys.modules:
        return
    for block in blocks:
        block._z3_leaf = True  # DeepSpeed has no call for one module before 0.16


class DeepSpeed(Engine):
    """DeepSpeed at any ZeRO stage. Here `wrapped` is a `DeepSpeedEngine`."""

    casts_weights = True
    resumes_by_itself = True
    why_not_streamed = "DeepSpeed, which places the weights itself. Use ZeRO-3's offload_param in its place."

    def __init__(self, accelerator: "Accelerator") -> None:
        super().__init__(accelerator)
        self.config: dict[str, Any] = accelerator.state.deepspeed_plugin.deepspeed_config
        self.stage = RunSettings(deepspeed=self.config).zero_stage
        self.shards_weights = self.stage == 3
        self.verb = "partitions" if self.stage else "optimizes"

    @property
    def name(self) -> str:
        """Such as "ZeRO-3"."""
        return f"ZeRO-{self.stage}" if self.stage else "DeepSpeed"

    def describe(self, settings: RunSettings) -> SettingsAndFindings:
        """Add DeepSpeed's config, and what was found in reading its file."""
        try:
            # The file has the line numbers and the duplicate keys; the engine's dict has the values in effect.
            path = str(settings.argument("deepspeed") or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"))
            source = path if os.path.isfile(path) else self.config
            settings, findings = with_config(settings, source)
        except FreezeError:
            findings = []
        return replace(settings, deepspeed=self.config), findings

    def checkpoint_overrides(self, wrapped: nn.Module) -> dict[str, Any]:
        """Turn off torch's check of recomputed shapes under an older ZeRO-3."""
        # It empties a recomputed frozen weight before torch compares shapes, and refills it for use.
        if self.stage == 3 and older_than("deepspeed", "0.20"):
            return {"determinism_check": "none"}
        return {}

    def prepare(self, parts: ModelParts) -> list[Finding]:
        """Under ZeRO-3, have each block of experts gathered whole."""
        if self.stage == 3:
            mark_zero3_leaves(parts.expert_blocks)
        return []

    def adjust_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Drop the parameter groups that are empty."""
        # DeepSpeed drops an empty group by itself, and the scheduler then has one rate too many.
        groups = getattr(optimizer, "param_groups", [])  # a placeholder for DeepSpeed's own optimizer has none
        groups[:] = [group for group in groups if group["params"]]

    def optimized(self, wrapped: nn.Module, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """The weights in the groups of DeepSpeed's own optimizer."""
        zero_optimizer = wrapped.optimizer
        # The name of its groups of 16-bit weights depends on the stage and the precision.
        for attribute in ("bit16_groups", "fp16_groups", "bf16_groups"):
            if hasattr(zero_optimizer, attribute):
                return list(chain.from_iterable(getattr(zero_optimizer, attribute)))
        if self.stage:
            raise AttributeError(f"{type(zero_optimizer).__name__} has no bit16_groups, fp16_groups or bf16_groups")
        return super().optimized(wrapped, zero_optimizer)

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        """True below stage 3."""
        return self.stage < 3

    def writes_later(self, path: Path) -> bool:
        """True for DeepSpeed's own files when its config asks for the decoupled writer."""
        is_deepspeeds_file = path.parent.name.startswith("global_step")
        return is_deepspeeds_file and truth(lookup(self.config, "checkpoint.writer.decoupled"))

    @contextmanager
    def gathering_without(self, wrapped: nn.Module, leave_out: Collection[str]) -> Iterator[None]:
        """Replace ZeRO-3's gathering of the whole model by one that skips `leave_out`."""

        # DeepSpeed's own exclusion gathers everything, and drops all that is frozen. So its method is not called.
        def gather(_original: Callable[..., Any], *_: object, **__: object) -> dict[str, torch.Tensor] | None:
            return _gather_state_dict(wrapped.module, leave_out)

        method = "_zero3_consolidated_16bit_state_dict"
        if not hasattr(wrapped, method):  # the engine is not built yet
            yield
            return
        with around(wrapped, method, gather):
            yield

    def saving_checkpoint(self, wrapped: nn.Module) -> AbstractContextManager[None]:
        """Make stage 1 save the frozen weights as stage 2 does."""
        # Only from stage 2 on does DeepSpeed save the frozen weights where zero_to_fp32 looks for them.
        if self.stage == 1:
            return around(wrapped, "_save_checkpoint", partial(_save_as_stage_2, wrapped))
        return nullcontext()

    @contextmanager
    def saving_slim(self, wrapped: nn.Module, frozen: Collection[str], folder: Path) -> Iterator[None]:
        """A context in which DeepSpeed saves its shards without the frozen weights.

        Afterwards zero_to_fp32 is disabled in the folder, since it would write a model that lacks them.
        """

        def save_without_frozen(save_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            kwargs["exclude_frozen_parameters"] = True
            return save_checkpoint(*args, **kwargs)

        # That exclusion misses the other names of a tied weight.
        def state_without_frozen(
            state_dict: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any
        ) -> dict[str, Any]:
            state = state_dict(*args, **kwargs)
            return {name: value for name, value in state.items() if name not in frozen}

        with (
            around(wrapped, "module_state_dict", state_without_frozen),
            around(wrapped, "save_checkpoint", save_without_frozen),
        ):
            yield
        if self.accelerator.is_local_main_process:
            _disable_conversion_scripts(folder)

    def load_slim(self, wrapped: nn.Module, folder: Path, load_as_usual: Callable[[], None]) -> None:
        """Load DeepSpeed's shards, allowing for the frozen weights that they lack."""
        step_folder = _latest_step_folder(folder)  # a slim checkpoint has no `latest` file to name it
        if step_folder is None:
            load_as_usual()
            return
        loaded_path = wrapped.load_checkpoint(str(folder), tag=step_folder.name, load_module_strict=False)[0]
        if loaded_path is None:
            raise FreezeError(f"DeepSpeed could not load {step_folder}. Resume with as many processes as saved it.")


def _gather_state_dict(model: nn.Module, leave_out: Collection[str]) -> dict[str, torch.Tensor] | None:
    """Gather a ZeRO-3 model's state dict, but for `leave_out`, onto rank 0's CPU. The other ranks get None."""
    is_first_rank = ranks.rank() == 0
    copies: dict[int, torch.Tensor] = {}  # by id, so that a tied weight is gathered once and stays tied
    state = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in leave_out:
            continue
        if id(tensor) not in copies:
            with gathered(tensor):  # every rank must take part
                copies[id(tensor)] = tensor.detach().to("cpu", copy=True) if is_first_rank else tensor
        state[name] = copies[id(tensor)]
    return state if is_first_rank else None


def _save_as_stage_2(wrapped: nn.Module, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `save` while a stage-1 engine poses as stage 2, so that it saves the frozen weights for zero_to_fp32.

    DeepSpeed tests for stage 2 by asking whether the engine partitions gradients, so that method is patched.
    """

    def always_true(_original: Callable[[], bool]) -> bool:
        return True

    with around(wrapped, "zero_optimization_partition_gradients", always_true):
        return save(*args, **kwargs)


def _disable_conversion_scripts(folder: Path) -> None:
    """Keep zero_to_fp32 from running on a slim checkpoint, where it would write a model without its frozen weights."""
    (folder / "latest").unlink(missing_ok=True)  # no copy of the script can start without this file
    for script in folder.glob("zero_to_*.py"):
        script.write_text(f"raise SystemExit({_NOTHING_TO_CONSOLIDATE!r})\n")


def _latest_step_folder(folder: Path) -> Path | None:
    """The checkpoint's global_stepN folder with the highest N, if it has any."""
    step_folders = [path for path in folder.glob("global_step*") if path.name[-1].isdecimal()]
    # Comparing lengths first puts global_step10 after global_step9.
    return max(step_folders, key=lambda path: (len(path.name), path.name), default=None)
