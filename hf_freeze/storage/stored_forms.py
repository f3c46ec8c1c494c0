"""The tensors that a streamed weight is stored in, and how it is put together from their copies on the device.

A plain weight is its own stored tensor. A 4-bit one also has its scales. A lazy one has its conversion's inputs.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import torch
from torch import nn

from ..models.lazy_weight import is_lazy
from ..models.narrowed_weight import is_plain_parameter
from ..models.tensor_bytes import shaped_like
from .conversions import Allocate, Conversion, Converted, Filling
from .four_bit import is_4bit, rebuilt_from, scales_of
from .weight_sources import Run, Sources


def can_be_streamed(weight: torch.Tensor) -> bool:
    """Whether we know how this kind of weight is stored."""
    return is_plain_parameter(weight) or is_lazy(weight) or is_4bit(weight)


def maker_of(weight: torch.Tensor) -> Converted | None:
    """What makes a lazy weight, or None for any other."""
    return weight.maker if is_lazy(weight) and isinstance(weight.maker, Converted) else None


def stored_tensors(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that have to be copied for these weights, each once."""
    stored = []
    for weight in weights:
        if maker := maker_of(weight):
            stored += maker.conversion.stored
        elif is_4bit(weight):
            stored += [weight, *scales_of(weight)]
        else:
            stored.append(weight)
    return list({id(tensor): tensor for tensor in stored}.values())


def conversions_of(weights: Iterable[torch.Tensor]) -> list[Conversion]:
    """The conversions that make the lazy ones among these weights, each once."""
    return list(dict.fromkeys(maker.conversion for maker in map(maker_of, weights) if maker))


def find_sources(weights: Sequence[torch.Tensor], sources: Sources) -> None:
    """Let `sources` know the files that these weights are mapped from, or made from."""
    for of_load in {conversion.sources for conversion in conversions_of(weights)}:
        sources.take_over(of_load)
    sources.find(weights)


def runs_of(weights: Sequence[torch.Tensor]) -> list[Run]:
    """The stored tensors of these weights, grouped as they are copied."""
    plain = stored_tensors(weight for weight in weights if not is_lazy(weight))
    converted = [run for conversion in conversions_of(weights) for run in conversion.runs]
    return [*(Run([tensor]) for tensor in plain if tensor.nbytes), *converted]


def stored_bytes(weights: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(weights))


def bytes_on_device(weight: torch.Tensor) -> int:
    """What a weight takes once it is there in its final form."""
    return weight.nbytes if is_lazy(weight) else stored_bytes([weight])


class Delivery:
    """Some weights on their way to the device: the copies to make, and what to do when those are done."""

    def __init__(self, weights: Sequence[torch.Tensor], allocate: Allocate) -> None:
        self.copies: list[Filling] = []
        self._allocate = allocate
        self._conversions: dict[Conversion, Callable[[], dict[str, torch.Tensor]]] = {}
        self._finishers = [self._prepare(weight) for weight in weights]

    def finish(self) -> list[nn.Parameter]:
        """Return a frozen stand-in for each weight. What was copied only to be converted is freed on the way."""
        self.copies, self._conversions = [], {}
        stand_ins = []
        while self._finishers:
            stand_ins.append(self._finishers.pop(0)())
        return stand_ins

    def _prepare(self, weight: torch.Tensor) -> Callable[[], nn.Parameter]:
        """Add a weight's copies, and return the function that makes its stand-in."""
        if maker := maker_of(weight):
            return self._prepare_converted(maker)
        own, *scales = map(self._add_copy, stored_tensors([weight]))
        if is_4bit(weight):
            return partial(rebuilt_from, weight, own, scales)
        return partial(nn.Parameter, own, requires_grad=False)

    def _prepare_converted(self, maker: Converted) -> Callable[[], nn.Parameter]:
        if maker.conversion not in self._conversions:
            copies, convert = maker.conversion.prepare(self._allocate)
            self.copies += copies
            self._conversions[maker.conversion] = cache(convert)
        converted = self._conversions[maker.conversion]
        return lambda: nn.Parameter(converted()[maker.name], requires_grad=False)

    def _add_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        buffer = self._allocate(tensor.nbytes)
        self.copies.append((buffer, Run([tensor])))
        return shaped_like(tensor, buffer)
