"""Which frozen weights stay on the host."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import nn

from ..config.settings import RunSettings
from ..engines import engine_for
from ..findings import Finding, FreezeError
from ..freezing.stack import Stack
from ..models.adapters import read_by_adapters
from ..models.tree import is_within, lineage, modules_by_path, parameters_by_name, token_embedding
from ..text import some, spans
from .narrowing import read_directly

TRL_WITHOUT_DEVICE_MAP = """--model_init_kwargs '{"device_map": null}'"""
_WITHOUT = "Or leave out stream_weights."


@dataclass(frozen=True)
class StreamedPart:
    path: str
    names: tuple[str, ...]
    n_bytes: int
    layer: int | None  # None for an embedding, whose rows are looked up on the host
    is_crossed: bool = False  # by backward


@dataclass(frozen=True)
class StreamPlan:
    parts: tuple[StreamedPart, ...] = ()  # in the order of the forward pass
    kept: tuple[StreamedPart, ...] = ()  # on the device, since backward crosses them and there is room

    @property
    def names(self) -> set[str]:
        return {name for part in self.parts for name in part.names}

    @property
    def n_bytes(self) -> int:
        return sum(part.n_bytes for part in self.parts)

    @property
    def crossed(self) -> list[StreamedPart]:
        return [part for part in self.parts if part.is_crossed]

    @property
    def in_transit(self) -> int:
        """On the device during a step: the layer at work, the next, and in backward the one that autograd holds."""
        largest = max((part.n_bytes for part in self.parts if part.layer is not None), default=0)
        return largest * (3 if self.crossed else 2)

    @property
    def notes(self) -> list[Finding]:
        groups = {
            "streamed": [part for part in self.parts if not part.is_crossed],
            "streamed in both directions": self.crossed,
            "kept on the device, as backward crosses them": self.kept,
        }
        layers = {fate: {part.layer for part in parts if part.layer is not None} for fate, parts in groups.items()}
        listed = "; ".join(f"{spans(indices)} {fate}" for fate, indices in layers.items() if indices)
        return [Finding("stream", "note", f"frozen weights of layers {listed}")] if listed else []

    def keeping(self, room: float) -> "StreamPlan":
        """Spread out, so that each copy that remains has more computing to hide behind.

        More room only adds to those kept, since a later plan sends none back.
        """
        crossed = self.crossed
        order = [crossed[index] for index in sorted(range(len(crossed)), key=lambda index: f"{index:016b}"[::-1])]
        totals = accumulate(part.n_bytes for part in order)
        kept = tuple(part for part, total in zip(order, totals, strict=True) if total <= room)
        return replace(self, parts=tuple(part for part in self.parts if part not in kept), kept=self.kept + kept)


def refuse_run_that_cannot_stream(settings: RunSettings) -> None:
    if reason := engine_for(settings).why_not_streamed:
        raise FreezeError(f"stream_weights does not work under {reason} Or launch with torchrun alone, for DDP.")
    if settings.data_parallel:
        raise FreezeError(
            "stream_weights does not work under DataParallel, which Trainer uses when it sees several GPUs. Start the "
            "script with torchrun, or set CUDA_VISIBLE_DEVICES to one card."
        )
    if settings.compiles:
        raise FreezeError(f"stream_weights does not work with torch.compile. Switch that off. {_WITHOUT}")


def refuse_placed_model(model: nn.Module, device: torch.device, is_streamed: bool) -> None:
    maps = (vars(module).get("hf_device_map") or {} for module in model.modules())
    is_mapped = any(str(place) != "cpu" for places in maps for place in places.values())
    if is_mapped or not (is_streamed or all(weight.is_cpu for weight in model.parameters())):
        raise FreezeError(
            "stream_weights needs the model on the host, and this one has a device map or has been moved. Load it with "
            "no device_map, do not move it, and give FreezeTopN to Trainer's constructor. For trl, add "
            f"{TRL_WITHOUT_DEVICE_MAP}."
        )
    if device.type not in ("cpu", "cuda"):
        raise FreezeError(f"stream_weights works on CUDA and on a CPU, not on {device.type}. Leave it out.")


class Streamable:
    """Reads the structure once, and then plans for any frozen set."""

    def __init__(self, model: nn.Module, stack: Stack) -> None:
        self.weights = weights = parameters_by_name(model)
        if odd := [name for name, weight in weights.items() if type(weight) is not nn.Parameter]:
            raise FreezeError(
                f"stream_weights cannot move quantized or sharded weights ({some(odd, 2)}). Load the model in 16 bits, "
                f"with no quantization_config. {_WITHOUT}"
            )
        self.layers: dict[str, int | None] = dict.fromkeys(_embeddings(model, stack))
        self.layers |= {path: index for index, paths in enumerate(stack.layers) for path in paths}
        # A weight that two of them share, or that the head is tied to, is needed in between.
        aliases = parameters_by_name(model, aliases=True).items()
        homes = {(w, next(filter(self.layers.__contains__, lineage(alias)), None)) for alias, w in aliases}
        uses, names = Counter(weight for weight, _ in homes), {weight: name for name, weight in weights.items()}
        modules = modules_by_path(model)
        self.movable: dict[str, list[str]] = {}
        for path, index in self.layers.items():
            # Of an embedding only the table is looked up on the host. Whatever else it holds computes on the device.
            candidates = [modules[path].weight] if index is None else modules[path].parameters()
            self.movable[path] = [names[w] for w in candidates if uses[w] == 1 and w.is_contiguous()]

    def plan(self, frozen: Collection[str], first_crossed: int) -> StreamPlan:
        parts, frozen = [], set(frozen)
        for path, index in self.layers.items():
            names = tuple(name for name in self.movable[path] if name in frozen)
            if any(self.weights[name].ndim > 1 for name in names):
                n_bytes = sum(self.weights[name].nbytes for name in names)
                parts.append(StreamedPart(path, names, n_bytes, index, index is not None and index >= first_crossed))
        return StreamPlan(tuple(parts))


def _embeddings(model: nn.Module, stack: Stack) -> list[str]:
    """The tables with a row for each token, unless a parent reads them by itself."""
    modules, table = modules_by_path(model), getattr(token_embedding(model), "weight", ())
    adapted = read_by_adapters(model)
    return [
        path
        for path, module in modules.items()
        if isinstance(module, nn.Embedding)
        and module.max_norm is None
        and module not in adapted
        and 0 < len(table) <= 2 * module.num_embeddings
        and any(is_within(path, home) for home in stack.feeders)
        and not any(path.rpartition(".")[2] in read_directly(type(modules[parent])) for parent in lineage(path))  # type: ignore[arg-type]
    ]
