"""The one owner of a model's storage: it applies a plan, and keeps what that takes on the model."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from transformers.modeling_utils import ModuleUtilsMixin, PreTrainedModel

from ..engines import ranks
from ..findings import Finding
from ..models.lazy_weight import is_lazy
from ..models.patching import override_property
from ..models.torch_internals import Change
from ..models.tree import parameters_by_name, unwrapped
from ..text import size
from .pinning import Pinning
from .recast_weights import RecastWeights
from .storage_plan import StoragePlan, StreamPlan
from .stored_forms import runs_of, stored_bytes
from .streamed_model import agree_between_ranks, route_through_streamer
from .streamer import Streamer
from .weight_sources import Sources

_ATTRIBUTE = "_hf_freeze_held_weights"


class HeldWeights:
    """A storage plan in force on a model.

    `recast` has the weights' dtypes, and `streamer` is told which layers come next, and copies them.

    It lives on the model for as long as any weight is recast or streamed, so the model's next Trainer finds it. A copy
    of the model keeps the recast weights, and streams nothing.
    """

    def __init__(self) -> None:
        self.recast = RecastWeights()
        self.sources = Sources()
        self.streamer = Streamer(Pinning(self.sources))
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
        if self.recast.is_sharded:
            return
        self.recast.cast_as_planned(model, plan)
        if device is not None:
            self.place(model, plan.stream, device)
        self.recast.install_hooks(model, plan, will_be_sharded)

        self._detach()
        if self.recast.model_dtypes or self.is_streaming:
            self._attach(unwrapped(model))

    def apply_to_borrowed(self, model: nn.Module, plan: StoragePlan, owner: "HeldWeights") -> None:
        """Like `apply`, for a model with some of another's weights, which that one's `owner` holds as the plan says."""
        weights = parameters_by_name(model)
        self.recast.remove_hooks()
        recast = [weights[name] for name in plan.dtypes]
        self.recast = RecastWeights({weight: owner.recast.loaded_dtype(weight) for weight in recast})
        if self.sources is not owner.sources:
            self.streamer.cancel_loans()
            self.sources, self.streamer = owner.sources, Streamer(owner.streamer.pinning)
        self.apply(model, plan, device=owner.streamer.link.device)

    def restore_dtypes(self, room: float, keep_masters: bool) -> bool:
        """Return to the loaded dtypes, if that takes no more than `room` bytes. False if some stay in 16 bits."""
        is_restored = self.recast.restore_dtypes(room, keep_masters)
        self._detach_if_idle()
        return is_restored

    @property
    def is_streaming(self) -> bool:
        return bool(self.streamer.weights)

    def memory_per_element(self, weights: Sequence[torch.Tensor]) -> float:
        """The mean bytes of the host's own memory that an element of these weights takes. A mapped one takes none."""
        on_host = (weight for weight in weights if weight.is_cpu and not is_lazy(weight))
        n_bytes = sum(weight.nbytes for weight in filter(self.streamer.pinning.is_in_memory, on_host))
        return n_bytes / max(1, sum(weight.numel() for weight in weights))

    def place(self, model: nn.Module, plan: StreamPlan, device: torch.device) -> None:
        """Stream what the plan names, wherever it is now, and put on the device what it no longer names."""
        while self._streaming_changes:
            self._streaming_changes.pop().remove()
        self.streamer.place(unwrapped(model), plan, device)
        if self.is_streaming:
            self._streaming_changes = route_through_streamer(unwrapped(model), self.streamer)

    def prepare_streaming(self, reserved: int) -> list[Finding]:
        """Give all ranks the same streamed weights, and choose what to pin. All ranks call it.

        `reserved` bytes of the host are left for other uses. Returns a note of where any frozen weights are.
        """
        agree_between_ranks(self.streamer)
        return ranks.run_without_timeout(partial(self._prepare_on_this_rank, reserved))

    def _prepare_on_this_rank(self, reserved: int) -> list[Finding]:
        # Only some rows of an embedding are ever read, and a change to its file could not be told from a touch.
        for embedding in self.streamer.embeddings.values():
            for source in filter(None, map(self.sources.of, embedding.weights)):
                source.take_digests()
        streamer = self.streamer
        frozen = [weight for weight in streamer.weights if weight not in streamer.trained]
        layers = [
            runs_of([w for w in layer.weights if w not in streamer.trained]) for layer in streamer.layers.values()
        ]
        where = streamer.pinning.choose(layers, streamer.link, reserved, streamer.host_bytes_to_come)
        message = f"{size(stored_bytes(frozen))} of frozen weights stay on the host, {where}"
        return [Finding("stream", "note", message)] if frozen else []

    def _forget_dtypes_after_a_cast(self) -> None:
        """Drop our hooks and the loaded dtypes if the user has cast the whole model, as with model.float()."""
        if self.recast.was_cast_by_user():
            self.recast.remove_hooks()
            self.recast.stop_guarding()
            self.recast = RecastWeights()
            self._detach_if_idle()

    def _attach(self, model: nn.Module) -> None:
        """Become an attribute of the model and of each transformers model in it, which a user may take out."""
        self._carriers = [model, *(module for module in model.modules() if isinstance(module, PreTrainedModel))]
        for module in self._carriers:
            vars(module)[_ATTRIBUTE] = self
        if self.recast.model_dtypes:
            override_property(PreTrainedModel, "dtype", _dtype_as_loaded)
        if self.is_streaming:
            override_property(PreTrainedModel, "device", _computing_device)

    def _detach(self) -> None:
        while self._carriers:
            vars(self._carriers.pop()).pop(_ATTRIBUTE, None)

    def _detach_if_idle(self) -> None:
        """Take this object off the model if no weight is recast or streamed any more."""
        if not (self.recast.model_dtypes or self.is_streaming):
            self._detach()


def _dtype_as_loaded(model: PreTrainedModel) -> torch.dtype:
    """Replaces `model.dtype`: for a model with recast weights, the dtype that it was loaded in."""
    # transformers gives the first weight's dtype, which may now be narrower, and TRL loads a reference model in it.
    held: HeldWeights | None = vars(model).get(_ATTRIBUTE)
    if held is None or model not in held.recast.model_dtypes or held.recast.was_cast_by_user():
        return ModuleUtilsMixin.dtype.fget(model)
    return held.recast.model_dtypes[model]


def _computing_device(model: PreTrainedModel) -> torch.device:
    """Replaces `model.device`: for a streamed model, the device that it computes on."""
    # transformers gives the first weight's device, which may now be the host, and scripts put their inputs there.
    held: HeldWeights | None = vars(model).get(_ATTRIBUTE)
    if held is None or not (held.streamer.layers or held.streamer.embeddings):
        return ModuleUtilsMixin.device.fget(model)
    return held.streamer.link.device
