"""What makes a model with weights on the host behave like any other: in calls, moves, loads, merges and under DDP."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..engines import ranks
from ..models.adapters import merging_layers
from ..models.lazy_weight import value_of
from ..models.patching import around
from ..models.tensor_bytes import as_bytes
from ..models.torch_internals import MOVE_METHOD, Change, Hook, around_call, ignore_in_ddp, own_parameters
from .four_bit import is_4bit, without_keeping_weight
from .stored_forms import stored_tensors
from .streamed_saves import save_in_small_shards
from .streamer import Streamer
from .weight_sources import Sources

Convert = Callable[[torch.Tensor], torch.Tensor]  # what to() and the like do to each tensor


def route_through_streamer(model: nn.Module, streamer: Streamer) -> list[Change]:
    """Patch the model's calls, moves, loads, saves and adapter merges to work with weights on the host.

    DDP is told to ignore those weights. Returns the patches and hooks, each of which can be removed.
    """
    weights = set(streamer.weights)
    changes: list[Change] = []
    for module in streamer.embeddings | streamer.layers:
        changes += _route_module(module, streamer, weights)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            changes.append(around(module, "save_pretrained", partial(save_in_small_shards, streamer, module)))
    for layer in merging_layers(model):
        if not weights.isdisjoint(layer.parameters()):
            changes += [around(layer, method, partial(_merge_on_host, layer)) for method in ("merge", "unmerge")]
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight in weights]
    return [*changes, ignore_in_ddp(model, names)]


def _route_module(module: nn.Module, streamer: Streamer, weights: set[torch.Tensor]) -> Iterator[Change]:
    """Wrap the calls, the moves and the loads of one streamed layer or embedding."""
    run = partial(Streamer.run_layer if module in streamer.layers else _run_embedding, streamer, module)
    # Wrapping the call covers hooks, and a forward that is replaced later. Wrapping forward covers code that calls it
    # directly. In an ordinary call both run, and the inner one finds the layer lent already.
    yield around_call(module, run)
    yield around(module, "forward", run)
    if module in streamer.crossed:
        for part in module.children():
            yield Hook(part, part.register_forward_pre_hook(partial(Streamer.before_part_of, streamer, module)))
        for owner in module.modules():
            if is_4bit(own_parameters(owner).get("weight")):
                yield around(owner, "forward", partial(without_keeping_weight, module))
    yield around(module, MOVE_METHOD, partial(_move_all_but_streamed, streamer, module))
    for owner in module.modules():
        if not weights.isdisjoint(owner.parameters(recurse=False)):
            yield Hook(owner, owner.register_load_state_dict_pre_hook(partial(_skip_equal_weights, streamer.sources)))


def agree_between_ranks(streamer: Streamer) -> None:
    """Give every rank the first one's streamed weights, as DDP does with all others. All ranks call it.

    A weight that every rank has left as it is in the same file needs no sending.
    """
    if ranks.world_size() == 1:
        return
    weights = streamer.weights
    origins_by_rank = ranks.gather([_origin(weight, streamer.sources) for weight in weights])
    for weight, *origins in zip(weights, *origins_by_rank, strict=True):
        if all(origins) and len(set(origins)) == 1:
            continue
        # A rank's weight may be lazy while another's is not, so a weight goes in its final form.
        for tensor in stored_tensors([weight]) if is_4bit(weight) else [weight]:
            _take_from_first_rank(tensor, streamer)


def _take_from_first_rank(tensor: torch.Tensor, streamer: Streamer) -> None:
    with streamer.sources.reading(tensor):
        own = value_of(tensor)
        sent = own.to(streamer.link.device, copy=True)
        ranks.barrier()
        dist.broadcast(sent, 0)
        received = sent.cpu()
        # A needless write would turn a mapped weight's pages into memory of this process's own.
        if not torch.equal(as_bytes(received), as_bytes(own)):
            tensor.data.copy_(received)


def _origin(weight: torch.Tensor, sources: Sources) -> tuple[tuple[int, int], ...]:
    """Identify a weight by the digests of its tensors' ends, to compare between ranks. Empty unless it is as stored."""
    # A 4-bit weight's scales come from the same checkpoint as its values.
    tensors = [weight] if is_4bit(weight) else stored_tensors([weight])
    return tuple(source.digests_of_ends() for source in sources.if_all_unedited(tensors))


def _run_embedding(
    streamer: Streamer, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call an embedding whose table is on the host."""
    if module in streamer.embeddings:
        streamer.move_thawed_to_device(module)
    with _LookupOnHost(streamer.sources):
        return call(*args, **kwargs)


class _LookupOnHost(TorchFunctionMode):
    """Runs `embedding` on the host, and sends only the rows to the device. A subclass's other steps run as usual."""

    def __init__(self, sources: Sources) -> None:
        super().__init__()
        self._sources = sources

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not nn.functional.embedding or not args[1].is_cpu:
            return function(*args, **kwargs)
        ids, table, *others = args
        self._sources.check([table])
        if ids.is_cpu:
            return function(*args, **kwargs)
        distinct, places = ids.cpu().unique(return_inverse=True)  # each row travels once
        return function(places.to(ids.device), function(distinct, table, *others, **kwargs).to(ids.device))


def _move_all_but_streamed(
    streamer: Streamer, module: nn.Module, move: Callable[..., nn.Module], convert: Convert, *args: Any, **kwargs: Any
) -> nn.Module:
    """Wraps to(), cuda() and the like. Streamed weights take the dtype and stay, and are later lent to the device."""
    host_layer = streamer.layers.get(module) or streamer.embeddings.get(module)
    if host_layer is None:
        return move(convert, *args, **kwargs)
    streamer.cancel_loans()
    for weight in host_layer.weights:
        # An empty tensor shows what the call would do to the weight.
        wanted = convert(torch.empty(0, dtype=weight.dtype, device=streamer.link.device))
        streamer.use(wanted.device)
        if wanted.dtype != weight.dtype:
            with streamer.sources.reading(weight):
                weight.data = weight.data.to(wanted.dtype)
    with host_layer.replaced_by([None] * len(host_layer.weights)):
        return move(convert, *args, **kwargs)


def _skip_equal_weights(sources: Sources, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Before a load, make each mapped weight that would not change load from itself, which writes nothing.

    Loading a checkpoint would otherwise write every mapped page, and so bring the whole model into memory.
    """
    for name, weight in own_parameters(module).items():
        value = state.get(prefix + name)
        if weight is None or not sources.of(weight) or not isinstance(value, torch.Tensor) or not value.is_cpu:
            continue
        with sources.reading(weight, value):
            if torch.equal(weight, value.to(weight.dtype)):
                state[prefix + name] = weight


def _merge_on_host(layer: nn.Module, merge: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps PEFT's merge or unmerge, which needs the adapter beside its base weight, and so on the host."""
    devices = {weight: weight.device for weight in layer.parameters() if not weight.is_cpu}
    try:
        for weight in devices:
            weight.data = weight.data.cpu()
        return merge(*args, **kwargs)
    finally:
        for weight, device in devices.items():
            weight.data = weight.data.to(device)
