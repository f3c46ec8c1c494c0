"""The kernel of fused experts, which transformers chooses by whether a graph is being built."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from .patching import replaced

_SETTING = "_experts_implementation_internal"


def configs_that_choose(layers: Iterable[nn.Module]) -> list[Any]:
    """The configs by which these layers' experts choose a kernel at each call."""
    configs = [vars(module).get("config") for layer in layers for module in layer.modules()]
    distinct = {id(config): config for config in configs}
    return [config for config in distinct.values() if getattr(config, _SETTING, None) == "auto"]


@contextmanager
def kernel_of_training(configs: list[Any]) -> Iterator[None]:
    """A context in which experts compute as they do with a graph.

    Without one, a short batch gets a kernel that copies an expert for each token, and that rounds differently.
    """
    with ExitStack() as undo:
        for config in configs:
            undo.enter_context(replaced(config, _SETTING, "grouped_mm"))
        yield
