"""FSDP2 and FSDP1: correcting a wrap policy that would waste the freeze, and checking the units that result."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import save_fsdp_model
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

from ..config.settings import RunSettings
from ..config.sources import SettingsAndFindings
from ..config.stepping import Stepping
from ..findings import Finding
from ..models.adapters import has_adapters
from ..models.tree import unwrapped
from ..text import count, some
from ..versions import older_than
from .base import Engine, ModelParts

if TYPE_CHECKING:
    from accelerate import Accelerator

# In these releases torch wants one dtype in a unit, and accelerate casts frozen weights to fp32 too.
_IS_EARLY_FSDP2 = older_than("torch", "2.8") or older_than("accelerate", "1.13")


class Fsdp2(Engine):
    """FSDP2. A "unit" is a module whose weights FSDP gathers and frees together."""

    shards_weights = True
    resumes_by_itself = True
    saves_adapter_alone = True
    may_save_nothing = True
    why_one_dtype = "FSDP2 before torch 2.8 or accelerate 1.13" if _IS_EARLY_FSDP2 else None
    why_not_slim = "FSDP resumes from a whole copy of its own"
    why_not_streamed = "FSDP, which places the weights itself. Use its CPU offload in its place."
    verb = "shards gradients and optimizer state for"

    def __init__(self, accelerator: "Accelerator") -> None:
        super().__init__(accelerator)
        self.plugin = accelerator.state.fsdp_plugin

    @property
    def name(self) -> str:
        """Either "FSDP1" or "FSDP2"."""
        return f"FSDP{self.plugin.fsdp_version}"

    @classmethod
    def can_step_in_parts(cls, stepping: Stepping) -> bool:
        """Only if it goes by elements, since no rank has a whole weight."""
        return stepping is Stepping.ELEMENTS

    def describe(self, settings: RunSettings) -> SettingsAndFindings:
        """Add FSDP's settings, as accelerate's plugin has them."""
        offload = self.plugin.cpu_offload
        # FSDP1 has a CPUOffload with a switch in it; FSDP2 has a class for each policy.
        is_offloaded = getattr(offload, "offload_params", type(offload).__name__ == "CPUOffloadPolicy")
        in_effect = {
            "version": self.plugin.fsdp_version,
            "cpu_offload": is_offloaded,
            "state_dict_type": str(self.plugin.state_dict_type).rpartition(".")[2],  # the enum member's name
            "activation_checkpointing": self.plugin.activation_checkpointing,
            "reshard_after_forward": self.plugin.reshard_after_forward,
            "sharding_strategy": getattr(self.plugin.sharding_strategy, "name", self.plugin.sharding_strategy),
            "dp_shard_size": getattr(self.accelerator.parallelism_config, "dp_shard_size", None),
        }
        return super().describe(replace(settings, fsdp=in_effect))

    def prepare(self, parts: ModelParts) -> list[Finding]:
        """Add the decoder layers' classes to a wrap policy that misses them, so that each layer is a unit."""
        policy = self.plugin.auto_wrap_policy
        if policy is not None and policy is not transformer_auto_wrap_policy:
            return []  # a policy that does not go by class; `inspect` checks its result
        wrapped = [] if policy is None else self._classes_to_wrap(parts.model)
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

    def _classes_to_wrap(self, model: nn.Module) -> list[str]:
        """The names of the classes that the wrap policy lists and that the model has."""
        names = self.plugin.transformer_cls_names_to_wrap
        if isinstance(names, str):
            names = names.split(",")
        elif names is None:
            names = getattr(model, "_no_split_modules", None) or []  # accelerate's default
        present = {type(module).__name__ for module in model.modules()}
        return [name for name in names if name in present]

    def inspect(self, wrapped: nn.Module, parts: ModelParts) -> list[Finding]:
        """Report an error if no decoder layer has a unit in it."""
        for layer in parts.layers:
            if any(isinstance(module, FSDPModule) for module in layer.modules()):
                return []
        message = "FSDP wrapped no decoder layer, so it gathers all of them at once and freezing saves little."
        return [Finding("fsdp-wrap", "error", message, _wrap_fix(parts))]

    @contextmanager
    def backward_ends_at(self, layer: nn.Module) -> Iterator[None]:
        """Keep this layer's backward from prefetching the frozen layer below it."""
        if not isinstance(layer, FSDPModule):
            yield
            return
        layer.set_modules_to_backward_prefetch([layer])  # naming the layer itself fetches nothing
        try:
            yield
        finally:
            layer.set_modules_to_backward_prefetch([])  # an empty list means the default

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        """Always true for FSDP2."""
        return True

    def save_shards_if_nothing_else(self, model: nn.Module, folder: Path) -> None:
        """Trainer's save_model() passes over a model that is to be saved in shards."""
        if "SHARDED" in str(self.plugin.state_dict_type):
            save_fsdp_model(self.plugin, self.accelerator, model, str(folder))

    def reshard(self, model: nn.Module) -> None:
        """Free the gathered weights of every unit."""
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


class Fsdp1(Fsdp2):
    """FSDP1, where a unit is one flat tensor that gets a whole gradient if any part of it trains."""

    why_one_dtype = "FSDP1, which flattens each unit into one tensor"

    def prepare(self, parts: ModelParts) -> list[Finding]:
        """Also turn on use_orig_params, and keep frozen and trainable weights in separate units."""
        findings = super().prepare(parts)
        if has_adapters(parts.model):
            return findings  # Trainer installs PEFT's policy, which gives each adapter its own unit.
        if not self.plugin.use_orig_params:
            self.plugin.use_orig_params = True
            message = "FSDP1 cannot flatten frozen and trainable weights together; use_orig_params is now true."
            findings.append(Finding("fsdp-flat", "note", message, "Set use_orig_params to true in the FSDP config."))
        if self.plugin.auto_wrap_policy is transformer_auto_wrap_policy:
            self.plugin.set_auto_wrap_policy(parts.model)
            policy = self.plugin.auto_wrap_policy  # now bound to the model's classes
            self.plugin.auto_wrap_policy = partial(_should_wrap, policy, _extra_units(parts))
        return findings

    def before_optimizer_load(self, optimizer: torch.optim.Optimizer) -> None:
        """Create the optimizer's state before it is loaded from a sharded checkpoint."""
        # accelerate reads from a sharded checkpoint only the state that exists already, which in a new run is none.
        from torch.distributed.checkpoint.state_dict import _init_optim_state

        if "SHARDED" in str(self.plugin.state_dict_type):
            _init_optim_state(optimizer.optimizer)

    def inspect(self, wrapped: nn.Module, parts: ModelParts) -> list[Finding]:
        """Report frozen weights that still get gradients, because they share a unit with trainable ones."""
        frozen, wasted = _count_frozen_in_flat_parameters(wrapped)
        if wasted <= 0.01 * frozen:
            return []
        message = (
            f"{count(wasted)} of the {count(frozen)} frozen parameters share an FSDP1 flat parameter with trainable "
            "ones, so they still get gradients."
        )
        fix = f"Use FSDP2, or freeze whole layers. {_wrap_fix(parts)}"
        return [Finding("fsdp-flat", "error" if wasted > frozen / 2 else "warning", message, fix)]

    def needs_every_gradient(self, wrapped: nn.Module) -> bool:
        """Never true for FSDP1, where a unit has one flat gradient."""
        return False


def _layer_classes(parts: ModelParts) -> list[str]:
    """The class names of the decoder layers."""
    return sorted({type(unwrapped(layer)).__name__ for layer in parts.layers})


def _wrap_fix(parts: ModelParts) -> str:
    """The advice for a wrap policy that misses the decoder layers."""
    names = _layer_classes(parts)
    return f"Set auto_wrap_policy to TRANSFORMER_BASED_WRAP and transformer_layer_cls_to_wrap to {names}."


def _count_frozen_in_flat_parameters(wrapped: nn.Module) -> tuple[int, int]:
    """Count all frozen parameters under FSDP1, and those of them that share a flat parameter with trainable ones."""
    frozen = 0
    beside_trainable = 0
    for unit in FullyShardedDataParallel.fsdp_modules(wrapped):
        flat = unit._flat_param
        if flat is None or flat._params is None:  # the unit has no weights, or use_orig_params is off
            continue
        sizes = zip(flat._params, flat._numels, strict=True)
        frozen_in_unit = sum(numel for weight, numel in sizes if not weight.requires_grad)
        frozen += frozen_in_unit
        if any(weight.requires_grad for weight in flat._params):
            beside_trainable += frozen_in_unit
    return frozen, beside_trainable


def _should_wrap(policy: Callable[..., bool], extra_units: set[nn.Module], module: nn.Module, **state: Any) -> bool:
    """An FSDP1 wrap policy that wraps `extra_units` as well as whatever `policy` wraps."""
    return module in extra_units or policy(module=module, **state)


def _extra_units(parts: ModelParts) -> set[nn.Module]:
    """Modules to wrap by themselves, so that what is left of a layer or of the root is all frozen or all trainable."""
    wrappable = _wrappable_leaves(parts)
    in_layers = _all_modules(parts.layers)
    outside_layers = [module for module in parts.model.modules() if module not in in_layers]
    groups = [outside_layers]  # the modules of each unit that FSDP would make without us
    groups += [list(layer.modules()) for layer in parts.layers]

    units: set[nn.Module] = set()
    for group in groups:
        frozen = _modules_with_weight(group, requires_grad=False)
        if not frozen:
            continue
        only_embeddings_are_frozen = all(isinstance(module, nn.Embedding) for module in frozen)
        if only_embeddings_are_frozen and frozen <= wrappable:
            units |= frozen
        else:
            trainable = _modules_with_weight(group, requires_grad=True)
            units |= trainable & wrappable
    return units


def _wrappable_leaves(parts: ModelParts) -> set[nn.Module]:
    """The modules that can safely be a unit: those with no children and no tied weight, outside the experts."""
    uses = Counter(id(weight) for _, weight in parts.model.named_parameters(remove_duplicate=False))
    # An expert runs on some ranks only, so as a unit it would hang the others.
    in_experts = _all_modules(parts.expert_blocks)
    leaves = set()
    for module in parts.model.modules():
        if list(module.children()) or module in in_experts:
            continue
        has_tied_weight = any(uses[id(weight)] > 1 for weight in module.parameters())
        if not has_tied_weight:
            leaves.add(module)
    return leaves


def _all_modules(roots: list[nn.Module]) -> set[nn.Module]:
    """These modules and all that are inside them."""
    modules: set[nn.Module] = set()
    for root in roots:
        modules.update(root.modules())
    return modules


def _modules_with_weight(modules: list[nn.Module], requires_grad: bool) -> set[nn.Module]:
    """Those of the modules that directly own a weight with this `requires_grad`."""
    owners = set()
    for module in modules:
        if any(weight.requires_grad == requires_grad for weight in module.parameters(recurse=False)):
            owners.add(module)
    return owners
