"""Deciding what to freeze: a pure function of a model's structure, shared by every job."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from ..config.options import FreezeOptions
from ..config.parsing import Amount, layer_count
from ..engines.tensors import full_numel
from ..findings import FreezeError
from ..models.adapters import told_to_train
from ..models.tree import frozen_names, is_within, lineage, modules_by_path, parameters_by_name
from ..text import some
from .patterns import matching
from .stack import Stack, find_stack


@dataclass(frozen=True)
class Selection:
    stack: Stack
    request: FreezeOptions
    n: int  # the layers before the first that the request lets train; spacing can make them more than were asked for
    train_every: int
    frozen: tuple[str, ...]  # every parameter that does not train, whoever froze it
    requested: tuple[str, ...]  # those that the request freezes; the user may have plans for the others
    trainable: tuple[str, ...]
    frozen_parameters: int
    trainable_parameters: int
    trainable_layers: tuple[int, ...]  # the layers in which something trains
    frozen_feeders: tuple[str, ...]
    tied: tuple[str, ...]  # modules after the layers that freeze because they share a weight with a feeder
    trainable_upstream: tuple[str, ...]  # trainable parameters before or inside the first n layers
    first_crossed: int  # the layer at which backward stops

    @property
    def frozen_layers(self) -> tuple[int, ...]:
        """The layers in which nothing trains."""
        return tuple(index for index in range(self.stack.depth) if index not in self.trainable_layers)

    @property
    def freezes_input(self) -> bool:
        return bool(self.n) or self.train_every > 1

    @property
    def spaced(self) -> range:
        """The layers that the request lets train."""
        return range(self.n, self.stack.depth, self.train_every)

    @property
    def total_parameters(self) -> int:
        return self.frozen_parameters + self.trainable_parameters


def select(model: nn.Module, request: FreezeOptions) -> Selection:
    selection = Selector(model, request).select(request.n, request.train_every)
    if not selection.trainable:
        raise FreezeError(
            f"Nothing is left to train with {selection.n} of {selection.stack.depth} layers frozen: all "
            f"{selection.frozen_parameters:,} parameters would be frozen, counting those that already are "
            f"({some(selection.frozen[::-1], 2)}). Freeze fewer layers, or name what should train in keep."
        )
    return selection


class Selector:
    """Reads the structure once, and then answers for any n and spacing."""

    def __init__(self, model: nn.Module, request: FreezeOptions) -> None:
        self.request = request
        self.stack = stack = find_stack(model, request.layers_path)
        self.modules, self.weights = modules_by_path(model), parameters_by_name(model)
        self.sizes = {name: full_numel(weight) for name, weight in self.weights.items()}
        self.already_frozen = set(frozen_names(model))
        first_names = {id(weight): name for name, weight in self.weights.items()}
        aliases = parameters_by_name(model, aliases=True)
        self.first_name = {alias: first_names[id(weight)] for alias, weight in aliases.items()}
        self.contents: dict[str, set[str]] = {}
        for alias, name in self.first_name.items():
            for path in [*lineage(alias), alias]:
                self.contents.setdefault(path, set()).add(name)
        self.layers = [self.under(paths) for paths in stack.layers]
        self.feeding = self.under(stack.feeders)
        self.also = self.matched(request.also, "also")
        self.keep = self.matched(request.keep, "keep")
        self.wished = self.under(told_to_train(self.modules)) & self.feeding

    def under(self, paths: Iterable[str]) -> set[str]:
        return set().union(*(self.contents.get(path, ()) for path in paths))

    def matched(self, patterns: Iterable[str], option: str) -> set[str]:
        aliases = (matching(pattern, self.first_name, self.stack.path, option) for pattern in patterns)
        return {self.first_name[alias] for found in aliases for alias in found}

    def select(self, amount: Amount, train_every: int | str = 1) -> Selection:
        depth = self.stack.depth
        if isinstance(train_every, str):
            raise FreezeError(
                "train_every='auto' needs a run to plan for: use FreezeTopN, or take k from plan_memory()."
            )
        training = range(depth - 1, layer_count(amount, depth, self.stack.path) - 1, -train_every)
        n = min(training, default=depth)
        upstream = set().union(self.feeding, *self.layers[:n]) if n or train_every > 1 else set()
        needed_later = set().union(*(self.layers[index] for index in training))
        chosen = ((upstream.union(*self.layers[n:]) - needed_later - self.wished) | self.also) - self.keep
        frozen = chosen | self.already_frozen
        frozen_size = sum(self.sizes[name] for name in frozen)
        return Selection(
            stack=self.stack,
            request=self.request,
            n=n,
            train_every=train_every,
            frozen=tuple(name for name in self.weights if name in frozen),
            requested=tuple(name for name in self.weights if name in chosen),
            trainable=tuple(name for name in self.weights if name not in frozen),
            frozen_parameters=frozen_size,
            trainable_parameters=sum(self.sizes.values()) - frozen_size,
            trainable_layers=tuple(index for index, names in enumerate(self.layers) if names - frozen),
            frozen_feeders=tuple(path for path in self.stack.feeders if self.under([path]) <= frozen),
            tied=self.tied_to(self.feeding & chosen),
            trainable_upstream=tuple(name for name in self.weights if name in upstream and name not in frozen),
            first_crossed=next(
                (i for i, names in enumerate(self.layers) if (names | self.feeding) - frozen), len(self.layers)
            ),
        )

    def tied_to(self, names: set[str]) -> tuple[str, ...]:
        inputs = (*self.stack.feeders, self.stack.path)
        aliases = (alias for alias, name in self.first_name.items() if name in names)
        others = dict.fromkeys(lineage(a)[-1] for a in aliases if not any(is_within(a, home) for home in inputs))
        # An embedding, such as T5's `shared`, is only the input under another name.
        return tuple(path for path in others if not isinstance(self.modules[path], nn.Embedding))
