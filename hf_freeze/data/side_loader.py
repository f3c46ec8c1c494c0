"""Reading a data loader's coming samples on the side, where that leaves the loader and its data untouched."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderShard

from .plain_data import is_plain_dataset

_SAMPLER_LIBRARIES = ("accelerate.", "torch.", "transformers.", "trl.")


def why_not_read_twice(loader: Any) -> str | None:
    """What keeps this loader from having a SideLoader, or None."""
    if not is_plain_dataset(getattr(loader, "dataset", None)):
        return "the data set is not a list or a datasets.Dataset without a transform"
    if not isinstance(loader, DataLoaderShard) or loader.batch_sampler is None:
        return "the data loader is not Trainer's usual one"
    if not all(type(sampler).__module__.startswith(_SAMPLER_LIBRARIES) for sampler in _samplers(loader)):
        return "the order of the samples comes from a sampler of your own"
    return None


class SideLoader:
    """The indices of the batches that one pass over a loader will give. Make it just before that pass begins."""

    def __init__(self, loader: DataLoaderShard) -> None:
        self._dataset = loader.dataset
        # The samplers are copied with their random generators, but not with their data.
        data = [self._dataset, *(getattr(sampler, "data_source", None) for sampler in _samplers(loader))]
        not_copied = {id(item): item for item in data}
        sampler, generator = copy.deepcopy((loader.batch_sampler, loader.generator), not_copied)
        # A whole loader, since it draws a random number before its sampler does.
        twin = DataLoaderShard(range(len(self._dataset)), batch_sampler=sampler, collate_fn=list, generator=generator)
        twin.set_epoch(loader.iteration)
        # The first batch is drawn now, since a sampler may seed itself from the global generator as it begins.
        with random_state_kept():
            self._undrawn = iter(twin.base_dataloader)
            self._drawn: deque[list[int]] = deque(islice(self._undrawn, 1))

    def indices_after(self, skipped: int) -> list[int] | None:
        """The sample indices of the batch that comes after the next `skipped` ones, or None if the pass ends first."""
        if skipped >= len(self._drawn):
            with random_state_kept():
                self._drawn.extend(islice(self._undrawn, skipped + 1 - len(self._drawn)))
        return self._drawn[skipped] if skipped < len(self._drawn) else None

    def advance(self) -> list[int] | None:
        """Keep step with the real loader, which has given a batch. Returns that batch's indices."""
        return None if self.indices_after(0) is None else self._drawn.popleft()

    def rows(self, indices: list[int]) -> list[Any]:
        """Read these samples."""
        # A callback may have given it a transform since the pass began.
        if not is_plain_dataset(self._dataset):
            raise TypeError("the data set is no longer a plain one")
        return [self._dataset[index] for index in indices]


def _samplers(loader: Any) -> Iterator[Any]:
    """The loader's batch sampler, and each sampler inside it."""
    sampler = loader.batch_sampler
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Undo whatever the block draws from the host's global generators."""
    with ExitStack() as undo, torch.random.fork_rng(devices=[]):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield
