"""Find a model's decoder layers, and the modules that feed them, from its structure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from os.path import commonprefix

from torch import nn

from ..engines.tensors import full_numel
from ..findings import FreezeError
from ..models import tree
from ..models.tree import ancestor_paths, is_within, join, parent_path
from ..text import suggestion
from .dataflow import children_feeding


@dataclass(frozen=True)
class Stack:
    """Where a model's decoder layers are."""

    path: str  # of the list of layers, such as "model.layers"
    layers: tuple[tuple[str, ...], ...]  # the module paths of each layer: one, unless the model keeps parallel lists
    feeders: tuple[str, ...]  # paths of the modules and parameters whose results go into the layers
    model_path: str  # the transformers model around the layers; anything outside it is the user's own

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(self.layers)

    @property
    def layer_paths(self) -> list[str]:
        """The module paths of all layers, in order."""
        return [path for paths in self.layers for path in paths]

    def is_in_layer(self, name: str, index: int) -> bool:
        """Whether the named module or parameter belongs to this layer."""
        return _is_within_any(name, self.layers[index])


def find_stack(model: nn.Module, layers_path: str | None = None) -> Stack:
    """Find the decoder layers, at `layers_path` if it is given. Raise FreezeError rather than guess."""
    finder = _StackFinder(model)
    path = finder.choose_list() if layers_path is None else finder.resolve(layers_path)
    parallel_lists = finder.parallel_lists(path)
    layers = []
    for name in finder.child_names(path):
        layers.append(tuple(join(list_path, name) for list_path in parallel_lists))
    feeders = [feeder for feeder in finder.feeders(path) if feeder not in parallel_lists]
    return Stack(path, tuple(layers), tuple(feeders), finder.model_path(path))


def _is_within_any(name: str, paths: Iterable[str]) -> bool:
    return any(is_within(name, path) for path in paths)


def _has_parameters(module: nn.Module) -> bool:
    return next(iter(module.parameters()), None) is not None


def _is_block(module: nn.Module) -> bool:
    """Whether the module is made of other modules, unlike a single linear layer, embedding or norm."""
    return bool(list(module.children())) and not hasattr(module, "weight")


def _best_scoring(paths: list[str], score: Callable[[str], int]) -> list[str]:
    """Keep the paths with the highest score. With a yes-or-no score, that is all of them if none has a yes."""
    scores = {path: score(path) for path in paths}
    best = max(scores.values(), default=0)
    return [path for path in paths if scores[path] == best]


class _StackFinder:
    """Answers questions about a model's lists: its outermost modules with parameters whose children are numbered.

    Each `path` argument is the path of such a list, unless a method says otherwise.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = tree.modules_by_path(model)
        self.models = tree.pretrained_models(model)
        self.lists: list[str] = []
        for path, module in self.modules.items():
            is_nested = _is_within_any(path, self.lists)
            if not is_nested and self._has_numbered_children(path) and _has_parameters(module):
                self.lists.append(path)

    def child_names(self, path: str) -> list[str]:
        """Return the names of any module's children."""
        module = self.modules[path]
        if isinstance(module, nn.ModuleList):
            # named_children() drops a module that is listed twice.
            return [str(index) for index in range(len(module))]
        return [name for name, _ in module.named_children()]

    def _has_numbered_children(self, path: str) -> bool:
        names = self.child_names(path)
        if not path or not names:
            return False
        return all(name.isdecimal() for name in names)

    def model_path(self, path: str) -> str:
        """Return the path of the transformers model that holds the module at `path`, or "" (the root) if none does."""
        for model_path in self.models:
            if is_within(path, model_path):
                return model_path
        return ""

    def _model_around(self, path: str) -> nn.Module:
        return self.modules[self.model_path(path)]

    def _token_embedding_paths(self, path: str) -> list[str]:
        """Return every path of the token embedding of the model around the list."""
        embedding = tree.token_embedding(self._model_around(path))
        return [name for name, module in self.modules.items() if module is embedding]

    # Which list holds the decoder layers.

    def choose_list(self) -> str:
        """Return the path of the decoder layers, narrowing the lists by one sign after another. A tie is an error."""
        candidates = [path for path in self.lists if self._holds_blocks(path)]
        candidates = _best_scoring(candidates, lambda path: _is_within_any(path, self.models))
        if len(self.models) > 1:
            # Of several models, prefer one that trains, and then one that reads text.
            candidates = _best_scoring(candidates, lambda path: tree.trains(self._model_around(path)))
            candidates = _best_scoring(candidates, lambda path: self._model_around(path).main_input_name == "input_ids")
        model_paths = {self.model_path(path) for path in candidates}
        if len(model_paths) == 1:
            candidates = self._narrow_within_one_model(candidates)
        if len(candidates) == 1:
            return candidates[0]
        if candidates and set(candidates) <= set(self.parallel_lists(candidates[0])):
            return candidates[0]  # they are all parts of the same layers
        raise FreezeError(f"Cannot tell which modules are the decoder layers. {self._advice()}")

    def _narrow_within_one_model(self, candidates: list[str]) -> list[str]:
        config = getattr(self._model_around(candidates[0]), "config", None)
        if getattr(config, "is_encoder_decoder", False):
            candidates = self._prefer_last_to_run(candidates)
        candidates = _best_scoring(candidates, self._closeness_to_token_embedding)
        candidates = _best_scoring(candidates, self._has_configured_depth)
        return self._prefer_last_to_run(candidates)

    def _prefer_last_to_run(self, candidates: list[str]) -> list[str]:
        """Drop the lists that feed another candidate, as an encoder feeds a decoder, unless all of them do."""

        def feeds_no_other(path: str) -> bool:
            others = [other for other in candidates if other != path]
            return not any(_is_within_any(path, self.feeders(other)) for other in others)

        return _best_scoring(candidates, feeds_no_other)

    def _holds_blocks(self, path: str) -> bool:
        """Whether the list holds layers, rather than embeddings, norms or the parts of a small head."""
        item_paths = [join(path, name) for name in self.child_names(path)]
        items = [self.modules[item_path] for item_path in item_paths if item_path in self.modules]
        weighted = [item for item in items if _has_parameters(item)]
        item_types = {type(item) for item in weighted}
        is_uniform = len(item_types) == 1 and len(weighted) == len(items)
        if is_uniform and not self.models:
            # Outside transformers, a layer may be as simple as one nn.Linear.
            return not isinstance(weighted[0], nn.Embedding)
        return all(_is_block(item) for item in weighted)

    def _closeness_to_token_embedding(self, path: str) -> int:
        """Count the leading parts that the list's path has in common with the token embedding's."""
        closeness = 0
        for embedding_path in self._token_embedding_paths(path):
            common_parts = commonprefix([embedding_path.split("."), path.split(".")])
            closeness = max(closeness, len(common_parts))
        return closeness

    def _has_configured_depth(self, path: str) -> bool:
        """Whether the list is as long as the config says that the text model is deep."""
        config = tree.text_config(self._model_around(path))
        depths = (getattr(config, "num_hidden_layers", None), getattr(config, "num_layers", None))
        return len(self.child_names(path)) in depths

    def resolve(self, layers_path: str) -> str:
        """Return the full path for the user's `layers_path`, which may leave out the wrappers above the model."""
        if layers_path in self.modules:
            matches = [layers_path]
        else:
            matches = [path for path in self.modules if path.endswith("." + layers_path)]
        if not matches:
            hint = suggestion(layers_path, self.lists)
            raise FreezeError(f"layers_path {layers_path!r} is not in the model.{hint} {self._advice()}")
        if len(matches) > 1:
            raise FreezeError(f"layers_path {layers_path!r} matches several modules. {self._advice()}")
        path = matches[0]
        if not self._has_numbered_children(path) and not isinstance(self.modules[path], (nn.Sequential, nn.ModuleDict)):
            raise FreezeError(f"layers_path {layers_path!r} is not a list of layers. {self._advice()}")
        return path

    def _advice(self) -> str:
        """Return the sentence of an error that says what `layers_path` could be."""
        if not self.lists:
            return "layers_path needs an nn.ModuleList or nn.Sequential with parameters, and the model has none."
        listed = ", ".join(f"{path!r} ({len(self.child_names(path))} layers)" for path in self.lists)
        return f"Set layers_path (--freeze_layers_path) to one of: {listed}."

    def parallel_lists(self, path: str) -> list[str]:
        """Return `path`, and the lists beside it that hold other parts of the same layers.

        XLM keeps attention, norms and feed-forward in separate lists; layer i is item i of each.
        """
        parent = ancestor_paths(path)[-1]
        names = self.child_names(path)
        feeders = self.feeders(path)
        parallel = [path]
        for other in self.lists:
            is_sibling = other != path and parent_path(other) == parent
            if not is_sibling or self.child_names(other) != names:
                continue
            if other in feeders or path in self.feeders(other):
                continue  # one runs after the other
            if isinstance(self.modules[other], nn.ModuleList) and self._has_configured_depth(other):
                parallel.append(other)
        return parallel

    # What feeds a list.

    def feeders(self, path: str) -> list[str]:
        """Return the outermost modules with weights, and the parameters, whose results go into the list."""
        found = self._feeders_in_code(path)
        embedding_paths = self._token_embedding_paths(path)
        serves_later_list = any(self._serves_later_list(embedding, path) for embedding in embedding_paths)
        if embedding_paths and not serves_later_list:
            found.append(embedding_paths[0])
        found = list(dict.fromkeys(found))  # each once, in order

        outermost = []
        for feeder in found:
            others = [other for other in found if other != feeder]
            if self._has_weights(feeder) and not _is_within_any(feeder, others):
                outermost.append(feeder)
        return outermost

    def _feeders_in_code(self, path: str) -> list[str]:
        """Return what feeds the list according to the forward() of its parent, and of each ancestor in turn."""
        found: list[str] = []
        child = path
        for parent in reversed(ancestor_paths(path)):
            child_name = child.rpartition(".")[2]
            names = children_feeding(self.modules[parent], child_name)
            if names is None:
                # Where the source cannot be read, take only what is certain.
                names = self._embeddings_registered_before(parent, child_name)
            found += [join(parent, name) for name in sorted(names)]
            if parent == self.model_path(path):
                break
            if child != path and self._holds_second_network(parent, child, found):
                break  # what comes in from further out may be meant for that network
            child = parent
        return found

    def _holds_second_network(self, parent: str, child: str, feeders: list[str]) -> bool:
        """Whether the module `parent` holds a list that is neither in `child` nor in one of the `feeders`."""
        return any(is_within(other, parent) and not _is_within_any(other, [child, *feeders]) for other in self.lists)

    def _serves_later_list(self, embedding_path: str, path: str) -> bool:
        """Whether a token embedding belongs with other layers, which this list feeds.

        Whisper's belongs with the decoder, where the layers to freeze are the encoder's.
        """
        owner = ancestor_paths(embedding_path)[-1]
        if is_within(path, owner) or path not in self.lists:
            return False
        for other in self.lists:
            is_owners_stack = is_within(other, owner) and self._holds_blocks(other)
            if is_owners_stack and _is_within_any(path, self._feeders_in_code(other)):
                return True
        return False

    def _embeddings_registered_before(self, parent: str, child_name: str) -> set[str]:
        names = self.child_names(parent)
        if child_name not in names:
            return set()
        earlier = names[: names.index(child_name)]
        return {name for name in earlier if isinstance(self.modules[join(parent, name)], nn.Embedding)}

    def _has_weights(self, feeder: str) -> bool:
        if feeder not in self.modules:
            return True  # it is a parameter itself
        return any(full_numel(weight) for weight in self.modules[feeder].parameters())
