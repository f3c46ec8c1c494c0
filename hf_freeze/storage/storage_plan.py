"""A storage plan: each weight's dtype and place, as a value. The run applies it, and the planner adds it up."""

from collections import Counter
from dataclasses import dataclass, field, replace

import torch

from ..config.settings import RunSettings
from ..findings import Finding
from ..text import some, spans

LAYERS_IN_TRANSIT = 2  # the layer at work, and the next


@dataclass(frozen=True)
class StreamedPart:
    """The frozen or the trainable weights of one layer or embedding, which can stay on the host."""

    path: str  # of the module
    names: tuple[str, ...]
    n_bytes: int
    layer: int | None  # None for an embedding, whose rows are looked up on the host
    is_crossed: bool = False  # backward passes through it, so it is needed twice


@dataclass(frozen=True)
class StreamPlan:
    """Which weights stay on the host."""

    parts: tuple[StreamedPart, ...] = ()  # the frozen ones, in the order of the forward pass
    kept: tuple[StreamedPart, ...] = ()  # on the device, since backward crosses them and there is room
    is_tight: bool = False  # the layers in transit may not fit beside the loss or the optimizer's step
    trained: tuple[StreamedPart, ...] = ()  # with their gradients and their optimizer's state
    waiting_state: tuple[str, ...] = ()  # the trainable weights on the device whose optimizer's state is on the host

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
    def trained_names(self) -> tuple[str, ...]:
        return tuple(name for part in self.trained for name in part.names)

    @property
    def in_transit(self) -> int:
        """The most bytes of streamed layers and their gradients that are on the device at once."""
        by_path = Counter({part.path: part.n_bytes for part in self.parts if part.layer is not None})
        by_path.update({part.path: 2 * part.n_bytes for part in self.trained})
        return LAYERS_IN_TRANSIT * max(by_path.values(), default=0)

    def is_swept_backward(self, settings: RunSettings) -> bool:
        """Whether a step goes through the layers in a sweep that keeps their inputs on the host."""
        return settings.may_sweep if self.trained else settings.is_swept and bool(self.crossed)

    @property
    def notes(self) -> list[Finding]:
        """Notes that say what becomes of each layer, or none if no layer is concerned."""
        return [Finding("stream", "note", words) for words in (self._fate_of_frozen, self._fate_of_trained) if words]

    @property
    def _fate_of_trained(self) -> str | None:
        on_host = []
        if self.trained:
            layers = spans({part.layer or 0 for part in self.trained})
            on_host.append(f"trainable layers {layers}, with their gradients and their optimizer's state")
        if self.waiting_state:
            on_host.append(f"the optimizer's state of {some(self.waiting_state, 2)}")
        return f"on the host, for lack of room on the GPU: {'; '.join(on_host)}" if on_host else None

    @property
    def _fate_of_frozen(self) -> str | None:
        parts_by_fate = {
            "streamed": [part for part in self.parts if not part.is_crossed],
            "streamed in both directions": self.crossed,
            "kept on the GPU, as backward crosses them": list(self.kept),
        }
        clauses = []
        for fate, parts in parts_by_fate.items():
            layers = {part.layer for part in parts if part.layer is not None}
            if layers:
                clauses.append(f"{spans(layers)} {fate}")
        return f"frozen weights of layers {'; '.join(clauses)}" if clauses else None

    def keeping(self, room: float) -> "StreamPlan":
        """This plan with as many crossed layers kept on the device as fit in `room` bytes.

        They are spread out, so that each copy that remains has more computing to hide behind. More room only adds to
        those kept, so that another plan moves few.
        """
        crossed, kept = self.crossed, []
        for index in _evenly_spread(len(crossed)):
            room -= crossed[index].n_bytes
            if room < 0:
                break
            kept.append(crossed[index])
        streamed = tuple(part for part in self.parts if part not in kept)
        return replace(self, parts=streamed, kept=(*self.kept, *kept))


def _evenly_spread(count: int) -> list[int]:
    """The numbers below `count`, in an order of which every beginning is evenly spread: 0, 4, 2, 6, 1, 5, 3, 7."""

    def with_bits_reversed(number: int) -> str:
        return f"{number:016b}"[::-1]

    return sorted(range(count), key=with_bits_reversed)


@dataclass(frozen=True)
class StoragePlan:
    """How each weight is held. One that it does not name is on the device, in the dtype that it was loaded in."""

    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # where a weight is not held as it was loaded
    notes: tuple[Finding, ...] = ()
    masters: dict[str, torch.dtype] = field(default_factory=dict)  # ours or the engine's; each with its loaded dtype
    rounded: tuple[str, ...] = ()  # the bf16 weights whose updates are rounded stochastically
    autocast: torch.dtype | None = None  # what masters compute in, if the run has no mixed precision of its own
    stream: StreamPlan = StreamPlan()
    # If kept layers have taken the room that sweeps leave: what to stream once a micro-batch goes by itself.
    stream_without_sweeps: StreamPlan | None = None
