"""Finding a model's decoder layers, and what feeds them, by structure."""

from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix

from torch import nn

from ..engines.tensors import full_numel
from ..findings import FreezeError
from ..models import tree
from ..models.tree import is_within, join, lineage
from ..text import suggestion
from .dataflow import feeders


@dataclass(frozen=True)
class Stack:
    path: str
    layers: tuple[tuple[str, ...], ...]  # the module paths of each layer: one, unless the model keeps parallel lists
    feeders: tuple[str, ...]  # paths of the modules and parameters whose results go into the layers
    model_path: str  # the transformers model around the layers; anything outside it is the user's own

    @property
    def depth(self) -> int:
        return len(self.layers)


def find_stack(model: nn.Module, layers_path: str | None = None) -> Stack:
    lists = _LayerLists(model)
    path = lists.choose() if layers_path is None else lists.resolve(layers_path)
    parallel = lists.parallel_lists(path)
    layers = tuple(tuple(join(part, name) for part in parallel) for name in lists.children(path))
    upstream = [feeder for feeder in lists.feeders(path) if feeder not in parallel]
    return Stack(path, layers, tuple(upstream), lists.model_path(path))


class _LayerLists:
    def __init__(self, model: nn.Module) -> None:
        self.modules = tree.modules_by_path(model)
        self.models = tree.pretrained_models(model)
        self.lists: list[str] = []
        for path, module in self.modules.items():
            nested = any(outer and is_within(path, outer) for outer in self.lists)
            if not nested and self.is_numbered(path) and any(True for _ in module.parameters()):
                self.lists.append(path)

    def children(self, path: str) -> list[str]:
        # named_children() drops a module that is listed twice.
        module = self.modules[path]
        if isinstance(module, nn.ModuleList):
            return [str(index) for index in range(len(module))]
        return [name for name, _ in module.named_children()]

    def is_numbered(self, path: str) -> bool:
        names = self.children(path)
        return bool(path and names) and all(name.isdecimal() for name in names)

    def model_path(self, path: str) -> str:
        return next((outer for outer in self.models if is_within(path, outer)), "")

    def model(self, path: str) -> nn.Module:
        return self.modules[self.model_path(path)]

    def choose(self) -> str:
        """Narrow the lists of blocks by one sign after another. A tie is an error, never a guess."""
        candidates = [path for path in self.lists if self.holds_blocks(path)]

        def narrow(score: Callable[[str], int]) -> None:
            scores = {path: score(path) for path in candidates}
            candidates[:] = [path for path in candidates if scores[path] == max(scores.values())]

        def is_last(path: str) -> bool:
            later = (other for other in candidates if other != path)
            return not any(is_within(path, feeder) for other in later for feeder in self.feeders(other))

        narrow(lambda path: any(is_within(path, outer) for outer in self.models))
        if len(self.models) > 1:
            narrow(lambda path: tree.trains(self.model(path)))
            narrow(lambda path: self.model(path).main_input_name == "input_ids")
        if len({self.model_path(path) for path in candidates}) == 1:
            if getattr(getattr(self.model(candidates[0]), "config", None), "is_encoder_decoder", False):
                narrow(is_last)
            narrow(self.closeness_to_tokens)
            narrow(self.has_configured_depth)
            narrow(is_last)
        if len(candidates) > 1 and set(candidates) <= set(self.parallel_lists(candidates[0])):
            del candidates[1:]
        if len(candidates) != 1:
            raise FreezeError(f"Cannot tell which modules are the decoder layers. {self.advice()}")
        return candidates[0]

    def resolve(self, layers_path: str) -> str:
        """A path may leave out the wrappers above the model."""
        paths = [path for path in self.modules if path == layers_path]
        paths = paths or [path for path in self.modules if path.endswith("." + layers_path)]
        if len(paths) != 1:
            problem = "matches several modules." if paths else "is not in the model."
            hint = "" if paths else suggestion(layers_path, self.lists)
            raise FreezeError(f"layers_path {layers_path!r} {problem}{hint} {self.advice()}")
        if not self.is_numbered(paths[0]) and not isinstance(self.modules[paths[0]], (nn.Sequential, nn.ModuleDict)):
            raise FreezeError(f"layers_path {layers_path!r} is not a list of layers. {self.advice()}")
        return paths[0]

    def advice(self) -> str:
        listed = ", ".join(f"{path!r} ({len(self.children(path))} layers)" for path in self.lists)
        if not listed:
            return "layers_path needs an nn.ModuleList or nn.Sequential with parameters, and the model has none."
        return f"Set layers_path (--freeze_layers_path) to one of: {listed}."

    def holds_blocks(self, path: str) -> bool:
        """Tells layers from a list of embeddings or norms, and from a small Sequential such as a head."""
        items = [self.modules[join(path, name)] for name in self.children(path) if join(path, name) in self.modules]
        weighted = [item for item in items if any(True for _ in item.parameters())]
        if not self.models and len({type(item) for item in weighted}) == 1 and len(weighted) == len(items):
            return not isinstance(weighted[0], nn.Embedding)
        return all(any(True for _ in item.children()) and not hasattr(item, "weight") for item in weighted)

    def closeness_to_tokens(self, path: str) -> int:
        embedding = tree.token_embedding(self.model(path))
        homes = [home.split(".") for home, module in self.modules.items() if module is embedding]
        return max((len(commonprefix([home, path.split(".")])) for home in homes), default=0)

    def has_configured_depth(self, path: str) -> bool:
        config = tree.text_config(self.model(path))
        depths = [getattr(config, name, None) for name in ("num_hidden_layers", "num_layers")]
        return len(self.children(path)) in depths

    def parallel_lists(self, path: str) -> list[str]:
        """XLM keeps attention, norms and feed-forward in lists side by side; layer i is item i of each."""
        parent, names = lineage(path)[-1], self.children(path)
        siblings = [other for other in self.lists if other != path and lineage(other)[-1] == parent]
        same_depth = [other for other in siblings if self.children(other) == names]
        earlier = self.feeders(path)
        sequential = [other for other in same_depth if other in earlier or path in self.feeders(other)]
        return [path, *(other for other in same_depth if other not in sequential and self.model_has_depth(other))]

    def model_has_depth(self, path: str) -> bool:
        return isinstance(self.modules[path], nn.ModuleList) and self.has_configured_depth(path)

    def feeders_in_code(self, path: str) -> list[str]:
        ancestors = lineage(path)
        found: list[str] = []
        for parent, child in zip(ancestors[::-1], [path, *ancestors[:0:-1]], strict=True):
            target = child.rpartition(".")[2]
            names = feeders(self.modules[parent], target)
            names = self.embeddings_before(parent, target) if names is None else names
            found += [join(parent, name) for name in sorted(names)]
            # With a second network in here, what comes in from outside may be meant for that one.
            inner = (other for other in self.lists if is_within(other, parent) and not is_within(other, child))
            beside = [other for other in inner if not any(is_within(other, feeder) for feeder in found)]
            if parent == self.model_path(path) or (child != path and beside):
                break
        return found

    def feeders(self, path: str) -> list[str]:
        found = self.feeders_in_code(path)
        embedding = tree.token_embedding(self.model(path))
        homes = [home for home, module in self.modules.items() if module is embedding]
        found += homes[:1] if not any(self.serves_another_stack(home, path) for home in homes) else []
        return [
            feeder
            for feeder in dict.fromkeys(found)
            if self.has_weights(feeder) and not any(other != feeder and is_within(feeder, other) for other in found)
        ]

    def serves_another_stack(self, home: str, path: str) -> bool:
        """As Whisper's token embedding does the decoder, where the layers to freeze are the encoder's."""
        owner = lineage(home)[-1]
        others = (other for other in self.lists if is_within(other, owner) and self.holds_blocks(other))
        return not is_within(path, owner) and any(path in self.feeder_lists(other) for other in others)

    def feeder_lists(self, path: str) -> list[str]:
        inputs = self.feeders_in_code(path)
        return [other for other in self.lists if any(is_within(other, feeder) for feeder in inputs)]

    def embeddings_before(self, parent: str, target: str) -> set[str]:
        """Where there is no source to read, only what is certain."""
        names = self.children(parent)
        earlier = names[: names.index(target)] if target in names else []
        return {name for name in earlier if isinstance(self.modules[join(parent, name)], nn.Embedding)}

    def has_weights(self, path: str) -> bool:
        return path not in self.modules or any(full_numel(weight) for weight in self.modules[path].parameters())
