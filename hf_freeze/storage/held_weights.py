"""The one owner of a model's storage. The rest of the package asks it, and does not look behind it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn
from transformers.modeling_utils import ModuleUtilsMixin, PreTrainedModel

from ..engines import ranks
from ..findings import Finding
from ..models.patching import override_property
from ..models.torch_internals import Change
from ..models.tree import parameters_by_name, unwrapped
from ..text import size
from .copy_cost import CopyCost
from .link import Link
from .pinning import Pinning
from .recast_weights import RecastWeights
from .storage_plan import StoragePlan, StreamPlan
from .stored_forms import runs_of, stored_bytes
from .streamed_model import agree_between_ranks, route_through_streamer
from .streamer import Streamer
from .waiting_tensors import WaitingRoom
from .weight_sources import Sources

_ATTRIBUTE = "_hf_freeze_held_weights"


class HeldWeights:
    """A storage plan in force on a model.

    It lives on the model for as long as any weight is recast or streamed, so the model's next Trainer finds it. A copy
    of the model keeps the recast weights, and streams nothing.
    """

    def __init__(self) -> None:
        self._recast = RecastWeights()
        self.sources = Sources()
        self._pinning = Pinning(self.sources)
        self._streamer = Streamer(self.sources, self._pinning)
        self._streaming_changes: list[Change] = []
        self._carriers: list[nn.Module] = []  # the modules that have this object as an attribute

    @classmethod
    def of(cls, model: nn.Module) -> "HeldWeights":
        """The HeldWeights that is attached to the model, or else a new, empty one."""
        for module in model.modules():
            held: HeldWeights | None = vars(module).get(_ATTRIBUTE)
            if held is not None:
                held._forget_dtypes_after_a_cast()
                return held
        return cls()

    def apply(
        self, model: nn.Module, plan: StoragePlan, will_be_sharded: bool = False, device: torch.device | None = None
    ) -> None:
        """Cast the weights as the plan says, and the others back to their loaded dtypes. With a `device`, also stream.

        It does nothing once a plan that recasts weights has been applied with `will_be_sharded`.
        """
        if self._recast.is_sharded:
            return
        self._recast.cast_as_planned(model, plan)
        if device is not None:
            self.place(model, plan.stream, device)
        self._recast.install_hooks(model, plan, will_be_sharded)

        self._detach()
        if self._recast.model_dtypes or self.is_streaming:
            self._attach(unwrapped(model))

    def apply_to_borrowed(self, model: nn.Module, plan: StoragePlan, owner: "HeldWeights") -> None:
        """Like `apply`, for a model with some of another's weights, which that one's `owner` holds as the plan says."""
        weights = parameters_by_name(model)
        self._recast.remove_hooks()
        self._recast = RecastWeights({weights[name]: owner.loaded_dtype(weights[name]) for name in plan.dtypes})
        if self.sources is not owner.sources:
            self._streamer.cancel_loans()
            self.sources, self._pinning = owner.sources, owner._pinning
            self._streamer = Streamer(self.sources, self._pinning)
        self.apply(model, plan, device=owner.device)

    # Dtypes

    def loaded_dtype(self, weight: torch.Tensor) -> torch.dtype:
        return self._recast.loaded_dtype(weight)

    def restore_dtypes(self, room: float, keep_masters: bool) -> bool:
        """Return to the loaded dtypes, if that takes no more than `room` bytes. False if some stay in 16 bits."""
        is_restored = self._recast.restore_dtypes(room, keep_masters)
        self._detach_if_idle()
        return is_restored

    def widen_thawed(self) -> None:
        """Return to fp32 the weights that were narrowed while frozen, and now take a gradient."""
        self._recast.widen_thawed()

    def refuse_if_edited(self) -> None:
        """Raise if a write to a weight that is held in 16 bits has been rounded."""
        self._recast.refuse_if_edited()

    def accept_writes(self) -> None:
        """Take the writes that such weights have had so far for exact, as an engine's broadcast is."""
        self._recast.accept_writes()

    def saving_masters(self) -> AbstractContextManager[None]:
        """A context in which a save keeps the masters in fp32, as a checkpoint must for an exact resume."""
        return self._recast.saving_masters()

    # Streaming

    @property
    def is_streaming(self) -> bool:
        return bool(self._streamer.weights)

    @property
    def streamed_weights(self) -> list[torch.Tensor]:
        return self._streamer.weights

    @property
    def device(self) -> torch.device:
        """The device that streamed layers are copied to."""
        return self._streamer.link.device

    @property
    def is_tight(self) -> bool:
        """Whether copies must leave the device after a pass, to make room for the loss and the optimizer."""
        return self._streamer.is_tight

    @property
    def link(self) -> Link:
        return self._streamer.link

    @property
    def copy_cost(self) -> CopyCost:
        return self._streamer.cost

    @property
    def bytes_copied(self) -> int:
        """How many bytes of streamed layers have been copied to the device so far."""
        return self._streamer.bytes_copied

    def waiting_room(self) -> WaitingRoom:
        """A new place for activations on the host, whose spare memory may keep pieces of these weights."""
        return WaitingRoom(self.link, self._streamer.spare_room)

    def streams_any(self, layers: Sequence[nn.Module]) -> bool:
        return any(layer in self._streamer.layers for layer in layers)

    def place(self, model: nn.Module, plan: StreamPlan, device: torch.device) -> None:
        """Stream what the plan names, wherever it is now, and put on the device what it no longer names."""
        while self._streaming_changes:
            self._streaming_changes.pop().remove()
        self._streamer.place(unwrapped(model), plan, device)
        if self.is_streaming:
            self._streaming_changes = route_through_streamer(unwrapped(model), self._streamer)

    def prepare_streaming(self, reserved: int) -> Finding:
        """Give all ranks the same streamed weights, and choose what to pin. All ranks call it.

        `reserved` bytes of the host are left for other uses. Returns a note of where the weights are.
        """
        agree_between_ranks(self._streamer)
        return ranks.run_without_timeout(partial(self._prepare_on_this_rank, reserved))

    def _prepare_on_this_rank(self, reserved: int) -> Finding:
        # Only some rows of an embedding are ever read, and a change to its file could not be told from a touch.
        for embedding in self._streamer.embeddings.values():
            for source in filter(None, map(self.sources.of, embedding.weights)):
                source.take_digests()
        layers = [runs_of(layer.weights) for layer in self._streamer.layers.values()]
        where = self._pinning.choose(layers, self.link, reserved)
        total = size(stored_bytes(self.streamed_weights))
        return Finding("stream", "note", f"{total} of frozen weights stay on the host, {where}")

    def pin_chosen(self) -> bool:
        """Read the weights that were chosen into pinned memory. Returns whether any was still to be read."""
        return self._pinning.pin_chosen(self.link)

    def expect(self, layers: Sequence[nn.Module]) -> None:
        """Start on the copies of these layers, which are about to be lent in this order."""
        for layer in filter(self._streamer.layers.__contains__, layers):
            self._streamer.move_thawed_to_device(layer)
        self._streamer.expect(layers)
        self._streamer.copy_ahead(parts=1)

    def lend(self, layer: nn.Module, then: Sequence[nn.Module]) -> AbstractContextManager[None]:
        """A context in which the layer's weights are on the device. `then` are the layers to come, in their order."""
        return self._streamer.lend(layer, then)

    def copy_ahead(self, parts: int) -> None:
        """During a loan, send one of so many parts that are left of the next layer."""
        self._streamer.copy_ahead(parts)

    def doubt_copies(self) -> None:
        """Before code of the user's runs: from now on, use a copy that is there only if it can be proved current."""
        self._streamer.doubt_copies()

    def cancel_loans(self) -> None:
        """Leave no copy on the device, and no layer lent to a backward pass that has failed."""
        self._streamer.cancel_loans()

    def _forget_dtypes_after_a_cast(self) -> None:
        """Drop our hooks and the loaded dtypes if the user has cast the whole model, as with model.float()."""
        if self._recast.was_cast_by_user():
            self._recast.remove_hooks()
            self._recast.stop_guarding()
            self._recast = RecastWeights()
            self._detach_if_idle()

    def _attach(self, model: nn.Module) -> None:
        """Become an attribute of the model and of each transformers model in it, which a user may take out."""
        self._carriers = [model, *(module for module in model.modules() if isinstance(module, PreTrainedModel))]
        for module in self._carriers:
            vars(module)[_ATTRIBUTE] = self
        if self._recast.model_dtypes:
            override_property(PreTrainedModel, "dtype", _dtype_as_loaded)
        if self.is_streaming:
            override_property(PreTrainedModel, "device", _computing_device)

    def _detach(self) -> None:
        while self._carriers:
            vars(self._carriers.pop()).pop(_ATTRIBUTE, None)

    def _detach_if_idle(self) -> None:
        """Take this object off the model if no weight is recast or streamed any more."""
        if not (self._recast.model_dtypes or self.is_streaming):
            self._detach()


def _dtype_as_loaded(model: PreTrainedModel) -> torch.dtype:
    """Replaces `model.dtype`: for a model with recast weights, the dtype that it was loaded in."""
    # transformers gives the first weight's dtype, which may now be narrower, and TRL loads a reference model in it.
    held: HeldWeights | None = vars(model).get(_ATTRIBUTE)
    if held is None or model not in held._recast.model_dtypes or held._recast.was_cast_by_user():
        return ModuleUtilsMixin.dtype.fget(model)
    return held._recast.model_dtypes[model]


def _computing_device(model: PreTrainedModel) -> torch.device:
    """Replaces `model.device`: for a streamed model, the device that it computes on."""
    # transformers gives the first weight's device, which may now be the host, and scripts put their inputs there.
    held: HeldWeights | None = vars(model).get(_ATTRIBUTE)
    if held is None or not (held._streamer.layers or held._streamer.embeddings):
        return ModuleUtilsMixin.device.fget(model)
    return held.device
