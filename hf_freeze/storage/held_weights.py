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
from . import sources
from .process_memory import PAGE_BYTES
from .recast_weights import RecastWeights
from .storage_plan import StoragePlan
from .stored_forms import stored_tensors
from .streamed_model import agree_between_ranks, route_through_streamer
from .streamer import Streamer

_ATTRIBUTE = "_hf_freeze_held_weights"
# A smaller weight shares its pages with its neighbours in the file.
_LEAST_BYTES_FOR_OWN_PAGE = 4 * PAGE_BYTES


class HeldWeights:
    """A storage plan in force on a model.

    It lives on the model for as long as any weight is recast or streamed, so the model's next Trainer finds it. A copy
    of the model keeps the recast weights, and streams nothing.
    """

    def __init__(self) -> None:
        self._recast = RecastWeights()
        self._streamer = Streamer()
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
            self._stream(unwrapped(model), plan, device)
        self._recast.install_hooks(model, plan, will_be_sharded)

        self._detach()
        if self._recast.model_dtypes or self.is_streaming:
            self._attach(unwrapped(model))

    def apply_to_borrowed(self, model: nn.Module, plan: StoragePlan, owner: "HeldWeights") -> None:
        """Like `apply`, for a model with some of another's weights, which that one's `owner` holds as the plan says."""
        weights = parameters_by_name(model)
        self._recast.remove_hooks()
        self._recast = RecastWeights({weights[name]: owner.loaded_dtype(weights[name]) for name in plan.dtypes})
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
    def streams_for_backward(self) -> bool:
        """Whether backward passes through any streamed layer."""
        return bool(self._streamer.crossed)

    @property
    def bytes_copied(self) -> int:
        """How many bytes of streamed layers have been copied to the device so far."""
        return self._streamer.bytes_copied

    def prepare_streaming(self, reserved: int) -> Finding:
        """Give all ranks the same streamed weights, digest the mapped embeddings, and pin what there is room for.

        `reserved` bytes of the host are left for other uses. Returns a note of where they are. All ranks call it.
        """
        agree_between_ranks(self._streamer)
        ranks.run_without_timeout(self._streamer.take_embedding_digests)
        return ranks.run_without_timeout(partial(self._streamer.pin_if_room, reserved))

    def lend(self, layer: nn.Module, tokens: int) -> AbstractContextManager[None]:
        """A context in which the layer's weights are on the device, for so many tokens to pass through it."""
        return self._streamer.lend(layer, tokens)

    def lend_for_backward(self, layer: nn.Module) -> AbstractContextManager[None]:
        """Like `lend`, but the layer that is copied meanwhile is the one below."""
        return self._streamer.lend(layer, tokens=0, for_backward=True)

    def cancel_loans(self) -> None:
        """Leave no copy under way, and no layer lent to a backward pass that has failed."""
        self._streamer.cancel_loans()

    def tokens_worth_a_loan(self) -> int:
        """How many tokens a layer should compute per copy, for the copy to cost little. 0 until one has been timed."""
        return self._streamer.link.headroom * self._streamer.cost.tokens_to_hide_a_copy

    def explain_slow_streaming(self, reason: str) -> None:
        """Tell the user, once for each reason, that every batch pays for its own copies."""
        self._streamer.cost.explain(reason)

    def advise_on_accumulation(self, tokens_per_batch: int, accumulated: int) -> None:
        """Tell the user which accumulation would hide the layers' copies, if the run has less."""
        self._streamer.cost.advise_on_accumulation(tokens_per_batch, accumulated)

    # Reading weights that may be mapped from files

    def source_of(self, weight: torch.Tensor) -> sources.WeightSource | None:
        """The weight's range of a file, or None if it is in memory only."""
        return sources.source_of(weight)

    def stored_tensors(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors that these weights are made of: themselves, their scales, or a conversion's inputs."""
        return stored_tensors(weights)

    def reading(self, weight: torch.Tensor) -> AbstractContextManager[None]:
        """A context for one read of a whole weight, which then takes no more memory than before."""
        return sources.evicting_pages_after(weight)

    def watchable_in_files(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The weights that are mapped from a file, and large enough for `looks_unedited` to answer."""
        large = (weight for weight in weights if weight.nbytes > _LEAST_BYTES_FOR_OWN_PAGE)
        return [weight for weight in large if sources.source_of(weight)]

    def looks_unedited(self, weight: torch.Tensor) -> bool:
        """Whether nobody has written to the middle page of a mapped weight. False for a weight that is not mapped."""
        # The kernel tracks writes by the page, so one byte stands for its page. Nothing is read into memory.
        source, middle = sources.source_of(weight), weight.nbytes // 2
        return source is not None and source.is_unedited(slice(middle, middle + 1))

    def _stream(self, model: nn.Module, plan: StoragePlan, device: torch.device) -> None:
        """Stream what the plan names, and replace the model's streaming patches with ones for those weights."""
        while self._streaming_changes:
            self._streaming_changes.pop().remove()
        self._streamer.follow(model, plan.stream, device)
        if self.is_streaming:
            self._streaming_changes = route_through_streamer(model, self._streamer)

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
