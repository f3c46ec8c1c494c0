"""What makes a model with weights on the host behave like any other: in calls, moves, loads and merges."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_utils import ModuleUtilsMixin, PreTrainedModel

from ..engines import ranks
from ..models.adapters import merging_layers
from ..models.mapped_files import passing_over, span_of
from ..models.patching import around, replaced
from ..models.torch_internals import MOVE_METHOD, around_call, ignored_by_ddp, own_parameters
from .stream_plan import StreamPlan
from .streamed_saves import save_in_small_shards
from .streamer import Streamer

_STREAMER = "_hf_freeze_streamer"


class _Patches(ExitStack):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Patches, ()


def streamer_of(model: nn.Module) -> Streamer | None:
    found = (vars(module)[_STREAMER][0] for module in model.modules() if _STREAMER in vars(module))
    return next((streamer for streamer in found if streamer.weights), None)


def stream(model: nn.Module, plan: StreamPlan, device: torch.device) -> None:
    """For the model's lifetime, or until the next plan."""
    streamer = streamer_of(model) or Streamer()
    for module in [module for module in model.modules() if _STREAMER in vars(module)]:
        vars(module).get(_STREAMER, (None, _Patches()))[1].close()
    streamer.use(torch.empty(0, device=device).device)  # with its index
    streamer.follow(model, plan)
    if not (weights := set(streamer.weights)):
        return
    patches = _Patches()
    patch = patches.enter_context
    for part in {model, *(module for module in model.modules() if isinstance(module, PreTrainedModel))}:
        patch(replaced(part, _STREAMER, (streamer, patches)))
        if isinstance(part, PreTrainedModel):
            patch(around(part, "save_pretrained", partial(save_in_small_shards, streamer, part)))
    for module in streamer.embeddings | streamer.layers:
        run = partial(Streamer.run_layer if module in streamer.layers else _look_up, streamer, module)
        # The whole call takes in hooks, and any forward that is wrapped or swapped later. Some code skips the call.
        patch(around_call(module, run))
        patch(around(module, "forward", run))
        patch(around(module, MOVE_METHOD, partial(_move, streamer, module)))
        for part in module.children() if module in streamer.crossed else ():
            patches.callback(part.register_forward_pre_hook(partial(Streamer.before_part_of, streamer, module)).remove)
        for owner in module.modules():
            if weights.intersection(owner.parameters(recurse=False)):
                patches.callback(owner.register_load_state_dict_pre_hook(_skip_equal_weights).remove)
    for layer in (layer for layer in merging_layers(model) if weights.intersection(layer.parameters())):
        for method in ("merge", "unmerge"):
            patch(around(layer, method, partial(_on_the_host, layer)))
    patch(ignored_by_ddp(model, [name for name, w in model.named_parameters(remove_duplicate=False) if w in weights]))
    PreTrainedModel.device = property(_computing_device)


def agree_between_ranks(streamer: Streamer) -> None:
    """Give every rank the first one's streamed weights, as DDP does with all others. All ranks call it.

    A weight that every rank has left as it is in the same file needs no sending.
    """
    if ranks.world_size() == 1:
        return
    weights = streamer.weights
    origins_by_rank = ranks.gather([_origin(weight) for weight in weights])
    for weight, *origins in zip(weights, *origins_by_rank, strict=True):
        if None not in origins and len(set(origins)) == 1:
            continue
        with passing_over(weight):
            sent = weight.detach().to(streamer.link.device, copy=True)
            ranks.meet()
            dist.broadcast(sent, 0)
            # A needless write would turn a mapped weight's pages into memory of this process's own.
            if not torch.equal(received := sent.cpu(), weight):
                weight.data.copy_(received)


def _origin(weight: torch.Tensor) -> int | None:
    """A digest of the two ends of a weight that is still as its file has it. None for any other."""
    span = span_of(weight)
    return span.digest_of_ends() if span and span.is_untouched() else None


def _computing_device(model: Any) -> torch.device:
    """transformers gives its first weight's device, and scripts put their inputs there."""
    streamer = vars(model).get(_STREAMER, (None,))[0]
    return (
        streamer.link.device
        if streamer and (streamer.layers or streamer.embeddings)
        else ModuleUtilsMixin.device.fget(model)
    )


class _LookupOnHost(TorchFunctionMode):
    """Only the rows travel, whatever else a subclass of Embedding does with them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.embedding or not args[1].is_cpu:
            return function(*args, **kwargs or {})
        if span := span_of(args[1]):
            span.file.check()
        return function(args[0].cpu(), *args[1:], **kwargs or {}).to(args[0].device)


def _look_up(streamer: Streamer, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if module in streamer.embeddings:
        streamer.release_thawed(module)
    with _LookupOnHost():
        return forward(*args, **kwargs)


def _move(streamer: Streamer, module: nn.Module, move: Any, convert: Any, *args: Any, **kwargs: Any) -> Any:
    """to(), cuda() and the like: the streamed weights take the dtype and stay, and later visit that device."""
    host = streamer.layers.get(module) or streamer.embeddings.get(module)
    if host is None:
        return move(convert, *args, **kwargs)
    streamer.settle()
    for weight in host.weights:
        wanted = convert(torch.empty(0, dtype=weight.dtype, device=streamer.link.device))
        streamer.use(wanted.device)
        if wanted.dtype != weight.dtype:
            with passing_over(weight):
                weight.data = weight.data.to(wanted.dtype)
    with host.replaced_by([None] * len(host.weights)):
        return move(convert, *args, **kwargs)


def _skip_equal_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Loading a checkpoint would write every mapped page, and so bring the whole model into memory."""
    for name, weight in own_parameters(module).items():
        value = state.get(prefix + name)
        if weight is not None and span_of(weight) and isinstance(value, torch.Tensor) and value.is_cpu:
            with passing_over(weight, value):
                if torch.equal(weight, value.to(weight.dtype)):
                    state[prefix + name] = weight


def _on_the_host(layer: nn.Module, merge: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PEFT adds an adapter to its base weight in place."""
    places = {weight: weight.device for weight in layer.parameters() if not weight.is_cpu}
    try:
        for weight in places:
            weight.data = weight.data.cpu()
        return merge(*args, **kwargs)
    finally:
        for weight, device in places.items():
            weight.data = weight.data.to(device)
