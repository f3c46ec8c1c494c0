"""Looking at a data loader's coming batches, where taking them early changes nothing."""

import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from ..engines import ranks
from ..findings import Finding, tell

# accelerate sets these on reaching the last batch, and gather_for_metrics trims by them.
_END_MARKS = ("end_of_dataloader", "remainder")
_RANDOM = "making a batch takes random numbers (with dataloader_num_workers above 0 it does not, in this process)"


@dataclass(eq=False)
class Coming:
    batch: Any
    end_marks: dict[str, Any] = field(default_factory=dict)
    error: Exception | None = None  # to be raised in its turn
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)  # of the prefix, by the key of a call


@dataclass
class DataSource:
    """What is known of one data set and its collator, across epochs."""

    active_loader: Callable[[], Any]
    collator: Any
    is_proved: bool = False  # a batch was seen to be made without random numbers
    why_not_early: str | None = None


class BatchQueue:
    """One pass over a loader. It stands in for the iterator, and yields the same batches."""

    def __init__(self, iterator: Iterator[Any], source: DataSource) -> None:
        self.iterator, self.source = iterator, source
        self.most_early = 2**12
        self.current: Coming | None = None
        self._handed_out: deque[Coming] = deque()  # and not yet begun
        self._early: deque[Coming] = deque()
        self._loader: Any = None
        self._is_started = self._is_exhausted = False
        self._settings: list[Any] = []

    def __iter__(self) -> "BatchQueue":
        return self

    def __next__(self) -> Any:
        if self._is_started and not self.source.why_not_early and self._scalars() != self._settings:
            self._stop("the data set or the collator is changed while it is read")
        coming = self._early.popleft() if self._early else self._take(is_early=False)
        if coming.error:
            raise coming.error
        for name, value in coming.end_marks.items():
            setattr(self._loader, name, value)
        self._handed_out.append(coming)
        return coming.batch

    @property
    def waiting(self) -> int:
        """The batches of this optimizer step that are yet to begin."""
        return len(self._handed_out)

    def begin_batch(self) -> None:
        self.current = self._handed_out.popleft() if self._handed_out else None

    def following(self) -> Iterator[Coming]:
        yield from (coming for coming in [*self._handed_out, *self._early] if not coming.error)
        source = self.source
        while source.is_proved and not (source.why_not_early or self._is_exhausted):
            if len(self._early) >= self.most_early:
                return
            before = self._end_marks()
            self._early.append(coming := self._take(is_early=True))
            vars(self._loader).update(before)
            if not coming.error:
                yield coming

    def _take(self, is_early: bool) -> Coming:
        # The first batch of an epoch also seeds the sampler.
        states = self._random_states() if self._is_started and not self.source.why_not_early else None
        try:
            coming = Coming(next(self.iterator))
        except Exception as error:
            self._is_exhausted = True
            return Coming(None, error=error)
        if not self._is_started:
            self._loader, self._is_started = self.source.active_loader(), True
            self.source.why_not_early = self.source.why_not_early or _why_not_this_loader(self._loader)
        if states is not None and states != self._random_states():
            self._stop(_RANDOM, also_early=is_early)
        self.source.is_proved |= states is not None
        coming.end_marks, self._settings = self._end_marks(), self._scalars()
        self._is_exhausted = bool(coming.end_marks.get("end_of_dataloader"))
        return coming

    def _stop(self, reason: str, also_early: bool = False) -> None:
        self.source.why_not_early = reason
        if count := len(self._early) + also_early:
            message = f"{count} batches were made ahead of their turn before we saw that {reason}."
            tell(
                Finding(
                    "read-ahead", "warning", f"{message} They may differ from those of a run that does not look ahead."
                )
            )

    def _end_marks(self) -> dict[str, Any]:
        return {name: getattr(self._loader, name) for name in _END_MARKS if hasattr(self._loader, name)}

    def _values(self) -> list[Any]:
        """What the collator and the data set hold, unless workers have their own copies of them."""
        makers = (self.source.collator, getattr(self._loader, "dataset", None))
        return [] if getattr(self._loader, "num_workers", 0) else [v for maker in makers for v in _held_by(maker)]

    def _scalars(self) -> list[Any]:
        return [repr(value) for value in self._values() if type(value) in (bool, int, float, str)]

    def _random_states(self) -> list[Any]:
        generators = (random, np.random, torch.default_generator, *self._values())
        return [state for state in map(_random_state, generators) if state is not None]


def _why_not_this_loader(loader: Any) -> str | None:
    if not isinstance(loader, (DataLoaderShard, DataLoaderDispatcher)):
        return "the data loader is not one of accelerate's"
    if getattr(loader, "use_stateful_dataloader", False):
        return "a stateful data loader would be saved ahead of the run"
    if isinstance(loader, DataLoaderDispatcher) and ranks.world_size() > 1:
        return 'one rank deals the batches out to the others (accelerator_config={"dispatch_batches": False} ends that)'
    return None


def _held_by(maker: Any) -> list[Any]:
    held = list(getattr(maker, "__dict__", {}).values())
    if inspect.isfunction(maker):
        used = inspect.getclosurevars(maker)
        held += [*used.nonlocals.values(), *used.globals.values()]
    return [*held, *(item for value in held if type(value) is dict and len(value) < 100 for item in value.values())]


def _random_state(generator: Any) -> Any:
    if generator is random or type(generator) is random.Random:
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return [np.asarray(part).tobytes() for part in generator.get_state()]
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return generator.get_state().numpy().tobytes() if isinstance(generator, torch.Generator) else None
