"""FSDP2 and FSDP1: mending a wrap policy that would waste the freeze, and checking the units that result."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

from ..config.settings import RunSettings
from ..config.sources import SettingsAndFindings
from ..findings import Finding
from ..models.adapters import has_adapters
from ..models.tree import unwrapped
from ..text import count, some
from ..versions import older_than
from .base import Engine, ModelParts

# torch then wants one dtype in a unit, and accelerate widens frozen weights too.
_IS_EARLY_FSDP2 = older_than("torch", "2.8") or older_than("accelerate", "1.13")


class Fsdp2(Engine):
    shards_weights = resumes_by_itself = may_save_nothing = True
    why_one_dtype = "FSDP2 before torch 2.8 or accelerate 1.13" if _IS_EARLY_FSDP2 else None
    why_not_slim = "FSDP resumes from a whole copy of its own"
    why_not_streamed = "FSDP, which places the weights itself. Use its CPU offload in its place."
    verb = "shards gradients and optimizer state for"

    def __init__(self, accelerator: Any) -> None:
        super().__init__(accelerator)
        self.plugin = accelerator.state.fsdp_plugin

    @property
    def name(self) -> str:
        return f"FSDP{self.plugin.fsdp_version}"

    def describe(self, settings: RunSettings) -> SettingsAndFindings:
        offload = self.plugin.cpu_offload
        in_effect = {
            "version": self.plugin.fsdp_version,
            "cpu_offload": getattr(offload, "offload_params", type(offload).__name__ == "CPUOffloadPolicy"),
            "state_dict_type": str(self.plugin.state_dict_type).rpartition(".")[2],
            "activation_checkpointing": self.plugin.activation_checkpointing,
            "reshard_after_forward": self.plugin.reshard_after_forward,
            "sharding_strategy": getattr(self.plugin.sharding_strategy, "name", self.plugin.sharding_strategy),
            "dp_shard_size": getattr(self.accelerator.parallelism_config, "dp_shard_size", None),
        }
        return super().describe(replace(settings, fsdp=in_effect))

    def prepare(self, parts: ModelParts) -> list[Finding]:
        policy = self.plugin.auto_wrap_policy
        if policy is not None and policy is not transformer_auto_wrap_policy:
            return []
        present = {type(module).__name__ for module in parts.model.modules()}
        named = self.plugin.transformer_cls_names_to_wrap
        named = named.split(",") if isinstance(named, str) else named
        if named is None:
            named = getattr(parts.model, "_no_split_modules", None) or []
        wrapped = [name for name in named if name in present] if policy is not None else []
        missing = [name for name in _layer_classes(parts) if name not in wrapped]
        if not missing:
            return []
        self.plugin.auto_wrap_policy = transformer_auto_wrap_policy
        self.plugin.transformer_cls_names_to_wrap = wrapped + missing
        message = (
            f"The FSDP wrap policy missed {some(missing)}, so frozen and trainable layers would have been gathered "
            "as one unit. Each layer is now a unit of its own."
        )
        return [Finding("fsdp-wrap", "note", message, _wrap_fix(parts))]

    def inspect(self, wrapped: nn.Module, parts: ModelParts) -> list[Finding]:
        if any(isinstance(module, FSDPModule) for layer in parts.layers for module in layer.modules()):
            return []
        message = "FSDP wrapped no decoder layer, so it gathers all of them at once and freezing saves little."
        return [Finding("fsdp-wrap", "error", message, _wrap_fix(parts))]

    @contextmanager
    def backward_ends_at(self, layer: nn.Module) -> Iterator[None]:
        # By default its backward prefetches the frozen layer below. Naming itself instead fetches nothing.
        units = [layer] if isinstance(layer, FSDPModule) else []
        for unit in units:
            unit.set_modules_to_backward_prefetch(units)
        try:
            yield
        finally:
            for unit in units:
                unit.set_modules_to_backward_prefetch([])

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        return True

    def reshard(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


class Fsdp1(Fsdp2):
    """A unit is one flat tensor, and it gets a whole gradient if any part of it trains."""

    why_one_dtype = "FSDP1, which flattens each unit into one tensor"

    def prepare(self, parts: ModelParts) -> list[Finding]:
        findings = super().prepare(parts)
        if has_adapters(parts.model):
            return findings  # Trainer installs PEFT's policy, which gives each adapter its own unit.
        if not self.plugin.use_orig_params:
            self.plugin.use_orig_params = True
            message = "FSDP1 cannot flatten frozen and trainable weights together; use_orig_params is now true."
            findings.append(Finding("fsdp-flat", "note", message, "Set use_orig_params to true in the FSDP config."))
        if self.plugin.auto_wrap_policy is transformer_auto_wrap_policy:
            self.plugin.set_auto_wrap_policy(parts.model)
            self.plugin.auto_wrap_policy = partial(_policy_or, self.plugin.auto_wrap_policy, _own_units(parts))
        return findings

    def before_optimizer_load(self, optimizer: Any) -> None:
        # accelerate reads from a sharded checkpoint only the state that exists already, which in a new run is none.
        from torch.distributed.checkpoint.state_dict import _init_optim_state

        if "SHARDED" in str(self.plugin.state_dict_type):
            _init_optim_state(optimizer.optimizer)

    def inspect(self, wrapped: nn.Module, parts: ModelParts) -> list[Finding]:
        flats = [unit._flat_param for unit in FullyShardedDataParallel.fsdp_modules(wrapped)]
        wasted = frozen = 0
        for flat in (flat for flat in flats if flat is not None and flat._params is not None):
            sizes = zip(flat._params, flat._numels, strict=True)
            frozen_here = sum(numel for weight, numel in sizes if not weight.requires_grad)
            frozen += frozen_here
            wasted += frozen_here if any(weight.requires_grad for weight in flat._params) else 0
        if wasted <= 0.01 * frozen:
            return []
        message = (
            f"{count(wasted)} of the {count(frozen)} frozen parameters share an FSDP1 flat parameter with trainable "
            "ones, so they still get gradients."
        )
        fix = f"Use FSDP2, or freeze whole layers. {_wrap_fix(parts)}"
        return [Finding("fsdp-flat", "error" if wasted > frozen / 2 else "warning", message, fix)]

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        return False


def _layer_classes(parts: ModelParts) -> list[str]:
    return sorted({type(unwrapped(layer)).__name__ for layer in parts.layers})


def _wrap_fix(parts: ModelParts) -> str:
    names = _layer_classes(parts)
    return f"Set auto_wrap_policy to TRANSFORMER_BASED_WRAP and transformer_layer_cls_to_wrap to {names}."


def _policy_or(policy: Callable[..., bool], extra: set[nn.Module], module: nn.Module, **state: Any) -> bool:
    return module in extra or policy(module=module, **state)


def _own_units(parts: ModelParts) -> set[nn.Module]:
    """Modules to wrap apart, so that what is left of a layer or of the root is all frozen or all trainable."""
    uses = Counter(id(weight) for _, weight in parts.model.named_parameters(remove_duplicate=False))
    in_layers = {module for layer in parts.layers for module in layer.modules()}
    # An expert runs on some ranks only, so as a unit it would hang the others.
    routed = {module for block in parts.expert_blocks for module in block.modules()}
    root = [module for module in parts.model.modules() if module not in in_layers]

    def can_stand_alone(module: nn.Module) -> bool:
        is_leaf = not any(True for _ in module.children())
        return is_leaf and module not in routed and all(uses[id(weight)] == 1 for weight in module.parameters())

    units: set[nn.Module] = set()
    for group in [root, *(list(layer.modules()) for layer in parts.layers)]:
        frozen = [m for m in group if any(not weight.requires_grad for weight in m.parameters(recurse=False))]
        trainable = [m for m in group if any(weight.requires_grad for weight in m.parameters(recurse=False))]
        if frozen and all(isinstance(m, nn.Embedding) and can_stand_alone(m) for m in frozen):
            units.update(frozen)
        elif frozen:
            units.update(filter(can_stand_alone, trainable))
    return units
