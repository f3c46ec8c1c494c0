"""Decide which weights to freeze. This only reads the model, so a run and the planner share it."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from ..config.options import FreezeOptions
from ..config.parsing import Amount, layer_count
from ..engines.tensors import full_numel
from ..findings import FreezeError
from ..models.adapters import LOAD_FOR_TRAINING, LOADED_FOR_INFERENCE, is_loaded_for_inference, told_to_train
from ..models.tree import ancestor_paths, frozen_names, is_within, modules_by_path, parameters_by_name, parent_path
from ..text import some
from .patterns import matching
from .stack import Stack, find_stack


@dataclass(frozen=True)
class Selection:
    """Which of a model's weights and layers are frozen, and which train. Names are in the model's order."""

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
    frozen_feeders: tuple[str, ...]  # the stack's feeders in which nothing trains
    tied: tuple[str, ...]  # modules after the layers that freeze because they share a weight with a feeder
    trainable_upstream: tuple[str, ...]  # trainable parameters before or inside the first n layers
    first_crossed: int  # the lowest layer that backward passes through; the depth if it passes through none

    @property
    def frozen_layers(self) -> tuple[int, ...]:
        """The layers in which nothing trains."""
        return tuple(index for index in range(self.stack.depth) if index not in self.trainable_layers)

    @property
    def freezes_input(self) -> bool:
        """Whether the request covers what feeds the layers, such as the embeddings."""
        return self.n > 0 or self.train_every > 1

    @property
    def spaced(self) -> range:
        """The layers that `n` and `train_every` let train. Unlike `trainable_layers`, it ignores `also` and `keep`."""
        return range(self.n, self.stack.depth, self.train_every)

    @property
    def total_parameters(self) -> int:
        """The number of elements in all the model's weights."""
        return self.frozen_parameters + self.trainable_parameters


def select(model: nn.Module, request: FreezeOptions) -> Selection:
    """Decide what the request freezes in this model. Raise FreezeError if nothing would be left to train."""
    selection = Selector(model, request).select(request.n, request.train_every)
    if not selection.trainable and is_loaded_for_inference(model):
        raise FreezeError(f"Nothing is left to train. {LOADED_FOR_INFERENCE} {LOAD_FOR_TRAINING}")
    if not selection.trainable:
        raise FreezeError(
            f"Nothing is left to train with {selection.n} of {selection.stack.depth} layers frozen: all "
            f"{selection.frozen_parameters:,} parameters would be frozen, counting those that already are "
            f"({some(reversed(selection.frozen), 2)}). Freeze fewer layers, or name what should train in keep."
        )
    return selection


class Selector:
    """Reads a model's structure once, and then makes a Selection for any `n` and `train_every`.

    A tied weight has several names, its aliases. The sets here hold only its first name.
    """

    def __init__(self, model: nn.Module, request: FreezeOptions) -> None:
        self.request = request
        self.stack = find_stack(model, request.layers_path)
        self.modules = modules_by_path(model)
        self.weights = parameters_by_name(model)
        self.sizes = {name: full_numel(weight) for name, weight in self.weights.items()}
        self.already_frozen = set(frozen_names(model))

        names_by_id = {id(weight): name for name, weight in self.weights.items()}
        self.first_name: dict[str, str] = {}  # by alias
        self._weights_by_path: dict[str, set[str]] = {}
        for alias, weight in parameters_by_name(model, aliases=True).items():
            name = names_by_id[id(weight)]
            self.first_name[alias] = name
            for path in [*ancestor_paths(alias), alias]:
                self._weights_by_path.setdefault(path, set()).add(name)

        # Sets of weight names.
        self.layers = [self._weights_under(paths) for paths in self.stack.layers]
        self.feeding = self._weights_under(self.stack.feeders)
        self.also = self._weights_matching(request.also, "also")
        self.keep = self._weights_matching(request.keep, "keep")
        self.feeding_trained_by_peft = self.feeding & self._weights_under(told_to_train(self.modules))

    def select(self, amount: Amount, train_every: int | str = 1) -> Selection:
        """Return the selection that freezes the first `amount` layers, and trains one in `train_every` of the rest."""
        if isinstance(train_every, str):
            raise FreezeError(
                "train_every='auto' needs a run to plan for: use FreezeTopN, or take k from plan_memory()."
            )
        depth = self.stack.depth
        n_asked = layer_count(amount, depth, self.stack.path)
        # Counted down from the last layer, so that it is always one of those that train.
        layers_to_train = range(depth - 1, n_asked - 1, -train_every)
        n = min(layers_to_train, default=depth)

        upstream: set[str] = set()
        if n > 0 or train_every > 1:
            upstream = self.feeding | self._weights_of_layers(range(n))
        requested = upstream | self._weights_of_layers(range(n, depth))
        # This also spares a weight that a frozen layer shares with one that trains.
        requested -= self._weights_of_layers(layers_to_train)
        requested -= self.feeding_trained_by_peft
        requested |= self.also
        requested -= self.keep

        frozen = requested | self.already_frozen
        trainable = self.weights.keys() - frozen
        trainable_layers = tuple(index for index, names in enumerate(self.layers) if names & trainable)
        frozen_feeders = tuple(path for path in self.stack.feeders if self._weights_under([path]) <= frozen)
        # Backward goes down to the lowest weight that trains.
        feeder_trains = bool(self.feeding & trainable)
        first_crossed = 0 if feeder_trains else min(trainable_layers, default=depth)
        return Selection(
            stack=self.stack,
            request=self.request,
            n=n,
            train_every=train_every,
            frozen=self._in_model_order(frozen),
            requested=self._in_model_order(requested),
            trainable=self._in_model_order(trainable),
            frozen_parameters=self._count_elements(frozen),
            trainable_parameters=self._count_elements(trainable),
            trainable_layers=trainable_layers,
            frozen_feeders=frozen_feeders,
            tied=self._later_modules_sharing(self.feeding & requested),
            trainable_upstream=self._in_model_order(upstream & trainable),
            first_crossed=first_crossed,
        )

    def _weights_under(self, paths: Iterable[str]) -> set[str]:
        names: set[str] = set()
        for path in paths:
            names.update(self._weights_by_path.get(path, ()))
        return names

    def _weights_of_layers(self, indices: Iterable[int]) -> set[str]:
        names: set[str] = set()
        for index in indices:
            names |= self.layers[index]
        return names

    def _weights_matching(self, patterns: Iterable[str], option: str) -> set[str]:
        """Return the weights that the patterns of `also` or `keep` match, under any of their aliases."""
        names = set()
        for pattern in patterns:
            for alias in matching(pattern, self.first_name.keys(), self.stack.path, option):
                names.add(self.first_name[alias])
        return names

    def _in_model_order(self, names: set[str]) -> tuple[str, ...]:
        return tuple(name for name in self.weights if name in names)

    def _count_elements(self, names: set[str]) -> int:
        return sum(self.sizes[name] for name in names)

    def _later_modules_sharing(self, names: set[str]) -> tuple[str, ...]:
        """Return the modules outside the layers and their feeders that use one of these weights, like a tied head."""
        layers_and_feeders = (*self.stack.feeders, self.stack.path)
        sharing = []
        for alias, name in self.first_name.items():
            if name not in names or any(is_within(alias, path) for path in layers_and_feeders):
                continue
            owner = parent_path(alias)
            # An embedding, such as T5's `shared`, is only the input under another name.
            if owner not in sharing and not isinstance(self.modules[owner], nn.Embedding):
                sharing.append(owner)
        return tuple(sharing)
