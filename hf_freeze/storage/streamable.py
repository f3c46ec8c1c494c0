"""Which weights can stay on the host, and which runs cannot stream at all."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import nn

from ..config.settings import RunSettings
from ..engines import engine_for
from ..findings import FreezeError
from ..freezing.stack import Stack
from ..models.adapters import belongs_to_adapter, is_read_by_save, read_by_adapters
from ..models.tree import ancestor_paths, is_within, modules_by_path, parameters_by_name, token_embedding
from ..text import size, some
from .narrowing import parts_read_directly
from .storage_plan import StreamedPart, StreamPlan
from .stored_forms import bytes_on_device, can_be_streamed

NOT_UNDER_DATA_PARALLEL = (
    "does not work under DataParallel, which Trainer uses when it sees several GPUs. Start the script with torchrun, "
    "or set CUDA_VISIBLE_DEVICES to one card."
)
# Of the device. The next layer arrives beside it, and even in 4 bits that takes more than the rest.
_MOST_FOR_ONE_LAYER = 0.85
_OR_WITHOUT = "Or leave out stream_weights."


def refuse_run_that_cannot_stream(settings: RunSettings) -> None:
    """Raise if the engine, DataParallel or torch.compile rules streaming out."""
    if reason := engine_for(settings).why_not_streamed:
        raise FreezeError(f"stream_weights does not work under {reason} Or launch with torchrun alone, for DDP.")
    if settings.data_parallel:
        raise FreezeError(f"stream_weights {NOT_UNDER_DATA_PARALLEL}")
    if settings.compiles:
        raise FreezeError(f"stream_weights does not work with torch.compile. Switch that off. {_OR_WITHOUT}")


def refuse_placed_model(model: nn.Module, device: torch.device, is_streamed: bool) -> None:
    """Raise unless the model is on the host or streamed already, and `device` is one that we can stream to."""
    is_on_host = all(weight.is_cpu for weight in model.parameters())
    if _has_device_map(model) or not (is_streamed or is_on_host):
        raise FreezeError(
            "stream_weights needs the model on the host, and this one has a device map or has been moved. Load it with "
            "no device_map, do not move it, and give FreezeTopN to Trainer's constructor. For a model that TRL loads "
            'in your own script, pass model_init_kwargs={"device_map": None}.'
        )
    if device.type not in ("cpu", "cuda"):
        raise FreezeError(f"stream_weights works on CUDA and on a CPU, not on {device.type}. Leave it out.")


def why_layer_is_too_large(plan: StreamPlan, limit: int | None) -> str | None:
    """A sentence that says so if one layer alone fills the device's `limit`, or else None."""
    layers = [part for part in (*plan.parts, *plan.kept, *plan.trained) if part.layer is not None]
    largest = max(layers, key=lambda part: part.n_bytes, default=None)
    if not limit or largest is None or largest.n_bytes <= _MOST_FOR_ONE_LAYER * limit:
        return None
    return (
        f"Layer {largest.layer} alone takes {size(largest.n_bytes)}, and the GPU has {size(limit)}. Streaming moves "
        "whole layers, so it needs a GPU with room for two."
    )


def _has_device_map(model: nn.Module) -> bool:
    """Whether a device map has put any part of the model elsewhere than on the CPU."""
    for module in model.modules():
        places = vars(module).get("hf_device_map") or {}
        if any(str(place) != "cpu" for place in places.values()):
            return True
    return False


class Streamable:
    """The weights of a model that can be streamed. It reads the structure once, and then plans for any frozen set."""

    def __init__(self, model: nn.Module, stack: Stack) -> None:
        """Find the layers and token embeddings, and the weights of each that could stay on the host if frozen."""
        self._weights = parameters_by_name(model)
        _refuse_unusual_weights(self._weights)
        self._stack_path = stack.path
        # They are small, and frameworks' kernels hold on to them. A module that PEFT trains whole is no such.
        self._adapters = {
            name for name in self._weights if belongs_to_adapter(model, name) and not is_read_by_save(name)
        }

        # The paths of the modules that could be streamed, each with its layer's index, or None for an embedding.
        self._layer_of: dict[str, int | None] = dict.fromkeys(_token_tables(model, stack))
        for position, paths in enumerate(stack.layers):
            self._layer_of |= dict.fromkeys(paths, position)

        modules, shared = modules_by_path(model), self._shared_weights(model)
        name_of = {weight: name for name, weight in self._weights.items()}
        self._movable: dict[str, list[str]] = {}
        for path, index in self._layer_of.items():
            # Of an embedding only the table is looked up on the host. Whatever else it holds computes on the device.
            candidates = [modules[path].weight] if index is None else modules[path].parameters()
            self._movable[path] = [name_of[w] for w in candidates if w not in shared and w.is_contiguous()]

    def _shared_weights(self, model: nn.Module) -> set[torch.Tensor]:
        """The weights that two layers share, or that the head is tied to. They must stay on the device."""
        homes = defaultdict(set)
        for alias, weight in parameters_by_name(model, aliases=True).items():
            home = next((path for path in ancestor_paths(alias) if path in self._layer_of), None)
            homes[weight].add(home)
        return {weight for weight, of_weight in homes.items() if len(of_weight) > 1}

    def plan(
        self, frozen: Collection[str], first_crossed: int, packed: Mapping[str, float] | None = None
    ) -> StreamPlan:
        """Stream every frozen weight that can be. Backward crosses the layers from `first_crossed` on.

        For a planned model, `packed` has the bytes per element of each weight that a quantizer will pack.
        """
        frozen, parts = set(frozen), []
        for path, index in self._layer_of.items():
            names = tuple(name for name in self._movable[path] if name in frozen)
            weights = [self._weights[name] for name in names]
            if not any(weight.ndim > 1 for weight in weights):
                continue  # norms and biases alone are not worth a copy
            n_bytes = 0
            for name, weight in zip(names, weights, strict=True):
                n_bytes += int(weight.numel() * packed[name]) if packed and name in packed else bytes_on_device(weight)
            is_crossed = index is not None and index >= first_crossed
            parts.append(StreamedPart(path, names, n_bytes, index, is_crossed))
        return StreamPlan(tuple(parts))

    def trainable_parts(self, dtypes: Mapping[str, torch.dtype]) -> list[StreamedPart]:
        """Each layer's share of the trainable weights, which are given with the dtypes that they are held in."""
        parts = []
        for path, index in self._layer_of.items():
            names = tuple(name for name in self._movable[path] if name in dtypes and name not in self._adapters)
            if index is not None and any(self._weights[name].ndim > 1 for name in names):
                n_bytes = sum(self._weights[name].numel() * dtypes[name].itemsize for name in names)
                parts.append(StreamedPart(path, names, n_bytes, index, is_crossed=True))
        return parts

    def matrices_outside_layers(self, names: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in names if self._weights[name].ndim > 1 and not is_within(name, self._stack_path))


def _refuse_unusual_weights(weights: dict[str, nn.Parameter]) -> None:
    """Raise if any weight is of a kind that we cannot copy, as a sharded one is."""
    unusual = [name for name, weight in weights.items() if not can_be_streamed(weight)]
    if unusual:
        raise FreezeError(
            f"stream_weights cannot move weights that are sharded, or quantized this way ({some(unusual, 2)}). "
            f"Load the model in 16 bits, or in bitsandbytes' 4 bits. {_OR_WITHOUT}"
        )


def _token_tables(model: nn.Module, stack: Stack) -> list[str]:
    """The paths of the token embeddings that can stay on the host.

    Only a call looks rows up on the host, so a table whose weight an adapter or an ancestor reads directly is left out.
    """
    modules, adapted = modules_by_path(model), read_by_adapters(model)
    vocabulary = len(getattr(token_embedding(model), "weight", ()))
    tables = []
    for path, module in modules.items():
        # With max_norm a lookup writes to the table.
        if not isinstance(module, nn.Embedding) or module.max_norm is not None:
            continue
        # Going by size leaves out small tables, such as those of positions or token types.
        has_row_per_token = vocabulary > 0 and module.num_embeddings >= vocabulary / 2
        is_feeder = any(is_within(path, feeder) for feeder in stack.feeders)
        if has_row_per_token and is_feeder and module not in adapted and not _is_read_by_an_ancestor(path, modules):
            tables.append(path)
    return tables


def _is_read_by_an_ancestor(path: str, modules: dict[str, nn.Module]) -> bool:
    """Whether the code of a module above reads this one's weight, in place of calling it."""
    own_name = path.rpartition(".")[2]
    kinds: list[type] = [type(modules[ancestor]) for ancestor in ancestor_paths(path)]
    return any(own_name in parts_read_directly(kind) for kind in kinds)
