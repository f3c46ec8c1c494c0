"""A reference model whose weights are the very tensors of the model that trains, where those are frozen and equal."""

import weakref
from collections.abc import Collection
from functools import partial

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..findings import Finding, tell
from ..freezing.stack import find_stack
from ..models.adapters import base_model_name, merging_layers
from ..models.lazy_weight import is_lazy, value_of
from ..models.narrowed_weight import is_plain_parameter
from ..models.torch_internals import Hook, own_parameters, write_count
from ..models.tree import ancestor_paths, modules_by_path, parameters_by_name
from ..models.weight_stamps import a_few_elements
from ..text import some
from .held_weights import HeldWeights
from .storage_plan import StoragePlan, StreamPlan
from .stored_forms import find_sources, stored_tensors
from .streamable import Streamable
from .weight_sources import Sources

_CHUNK_ELEMENTS = 2**22
_ATTRIBUTE = "_hf_freeze_shared_weights"


class SharedWeights:
    """The weights that a reference model has from a policy. It stays on the reference model for good."""

    def __init__(self, reference: nn.Module, layers_path: str | None) -> None:
        self.reference = reference
        self._policy = nn.Module()  # until there is one
        self.stack = find_stack(reference, layers_path)
        self._shared: dict[torch.Tensor, torch.Tensor] = {}  # each weight, with a few of its values
        self._meant_to_train: set[torch.Tensor] = set()  # shared though they need a gradient, as "auto" has no N yet
        self._adapters: list[nn.Module] = []  # the policy's layers that can be merged into a weight
        self._compared_at: object = None  # the stamp when the values were last compared
        modules = modules_by_path(reference)
        self._hooks = []
        for module in (modules[path] for path in ancestor_paths(self.stack.path)):
            self._hooks.append(Hook(module, module.register_forward_pre_hook(self._before_call)))
        # A weight may be thawed and trained, by any optimizer, with no call of the reference model in between.
        handle = register_optimizer_step_pre_hook(partial(_before_optimizer_step, weakref.ref(self)))
        weakref.finalize(self, handle.remove)

    @classmethod
    def of(cls, reference: nn.Module, layers_path: str | None) -> "SharedWeights":
        """The one that is attached to this reference model, which may have served another policy, or else a new one."""
        if _ATTRIBUTE not in vars(reference):
            vars(reference)[_ATTRIBUTE] = cls(reference, layers_path)
        shared: SharedWeights = vars(reference)[_ATTRIBUTE]
        return shared

    @property
    def n_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._shared)

    def share(self, policy: nn.Module, frozen: Collection[str]) -> None:
        """Share those of the policy's weights with these names that the reference model has too, and no others."""
        self._refuse_changes()
        weights = parameters_by_name(policy)
        wanted = {weights[name] for name in frozen}
        held, counterparts = HeldWeights.of(policy), _by_aliases(self.reference)
        sources = Sources()
        find_sources([*wanted, *counterparts.values()], sources)
        replacements = {}
        for aliases, weight in _by_aliases(policy).items():
            own = counterparts.get(aliases)
            if weight in wanted and own is not None and own is not weight and _is_equal(own, weight, held, sources):
                replacements[own] = weight
        self._give_copies([weight for weight in self._shared if weight not in wanted and weight not in replacements])
        self._replace(replacements)

        self._policy, self._adapters = policy, merging_layers(policy)
        self._shared = {weight: _a_few_values(weight) for weight in self.reference.parameters() if weight in wanted}
        self._meant_to_train = {weight for weight in self._shared if weight.requires_grad}
        self._follow_policy()

    def undo_freezing_of_reference(self) -> None:
        """While "auto" has no N, a script that freezes its reference model freezes the whole policy too. Undo that."""
        if not any(weight.requires_grad for weight in self._meant_to_train):
            for weight in self._meant_to_train:
                weight.requires_grad_()

    def stop_sharing_thawed(self) -> None:
        """Give the reference model its own copy of each weight that has been thawed, or that has a gradient."""
        thawed = []
        for weight in self._shared:
            if weight.requires_grad and (weight not in self._meant_to_train or weight.grad is not None):
                thawed.append(weight)
        if thawed:
            self._refuse_changes()
            self._give_copies(thawed)
            self._follow_policy()

    def _follow_policy(self) -> None:
        """Make the reference model compute with the shared weights as the policy holds them: narrowed, or streamed."""
        held = HeldWeights.of(self._policy)
        shared = {name: w for name, w in parameters_by_name(self.reference).items() if w in self._shared}
        streamed = set(held.streamer.weights)
        streamed_names = [name for name, weight in shared.items() if weight in streamed]
        stream = StreamPlan()
        if streamed_names:
            stream = Streamable(self.reference, self.stack).plan(streamed_names, first_crossed=self.stack.depth)
        loaded_dtype = held.recast.loaded_dtype
        narrowed = {name: weight.dtype for name, weight in shared.items() if weight.dtype != loaded_dtype(weight)}
        HeldWeights.of(self.reference).apply_to_borrowed(self.reference, StoragePlan(narrowed, stream=stream), held)

    def _before_call(self, *_: object) -> None:
        """A forward pre-hook: stop sharing weights that have been thawed, and raise if one has been written to."""
        self.stop_sharing_thawed()
        # A merge writes through .data, which no counter sees.
        stamp = sum(map(write_count, self._shared)), [getattr(layer, "merged", None) for layer in self._adapters]
        if stamp != self._compared_at:
            self._compared_at = stamp
            self._refuse_changes()

    def _refuse_changes(self) -> None:
        """Raise for shared weights whose few values are not as they were when last looked at."""
        changed = []
        for name, weight in parameters_by_name(self.reference).items():
            if weight in self._shared:
                before, now = self._shared[weight], _a_few_values(weight)
                self._shared[weight] = now
                # One that was lazy had no values to compare, and loading it is no write.
                is_changed = write_count(weight) > 0 if len(now) > len(before) else not torch.equal(before, now)
                if is_changed:
                    changed.append(name)
        if changed:
            message = (
                f"{len(changed)} frozen weights ({some(changed)}) have been changed, and with them the reference "
                "model's, which are the same tensors."
            )
            tell(Finding("reference-changed", "error", message, "Change the model before you make the Trainer."))

    def _give_copies(self, weights: list[torch.Tensor]) -> None:
        """Give the reference model copies of its own, on the device and in the dtype that they were loaded in."""
        held, replacements = HeldWeights.of(self._policy), {}
        for weight in weights:
            device = held.streamer.link.device if held.is_streaming else weight.device
            copy = value_of(weight).to(device, held.recast.loaded_dtype(weight), copy=True)
            replacements[weight] = nn.Parameter(copy, requires_grad=False)
            del self._shared[weight]
        self._replace(replacements)

    def _replace(self, replacements: dict[torch.Tensor, torch.Tensor]) -> None:
        """Put each new weight wherever the reference model holds the old one."""
        for table in map(own_parameters, self.reference.modules()):
            table.update({name: replacements[weight] for name, weight in table.items() if weight in replacements})


def _before_optimizer_step(sharing: "weakref.ref[SharedWeights]", *_: object) -> None:
    if shared := sharing():
        shared.stop_sharing_thawed()


def _by_aliases(model: nn.Module) -> dict[frozenset[str], nn.Parameter]:
    """Each weight by all of its names, without PEFT's additions. So a tied weight matches only one tied alike."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, weight in parameters_by_name(model, aliases=True).items():
        names.setdefault(weight, []).append(base_model_name(name))
    return {frozenset(aliases): weight for weight, aliases in names.items()}


def _is_equal(own: torch.Tensor, weight: torch.Tensor, held: HeldWeights, sources: Sources) -> bool:
    """Whether the reference model's own weight is the policy's as that was loaded."""
    are_plain = all(is_plain_parameter(tensor) or is_lazy(tensor) for tensor in (own, weight))
    if not are_plain or own.is_meta or weight.is_meta:
        return False
    if own.shape != weight.shape or own.dtype != held.recast.loaded_dtype(weight):
        return False
    ranges = _ranges_of(own, sources)
    if ranges and ranges == _ranges_of(weight, sources):
        return True  # with no need to read either
    with sources.reading(own, weight):
        chunks = zip(*(value_of(tensor).flatten().split(_CHUNK_ELEMENTS) for tensor in (own, weight)), strict=True)
        return all(torch.equal(ours, theirs.to(ours)) for ours, theirs in chunks)


def _ranges_of(weight: torch.Tensor, sources: Sources) -> list[tuple[object, int]]:
    """The file and the offset of each tensor that the weight is made of, if all are as stored."""
    return [(source.file.identity, source.offset) for source in sources.if_all_unedited(stored_tensors([weight]))]


def _a_few_values(weight: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements, in a form that a move or a lossless cast leaves the same."""
    if is_lazy(weight):
        return torch.empty(0)  # it is not read for this. If it is written to, it is lazy no more.
    return a_few_elements(weight).to("cpu", torch.float64, copy=True)
