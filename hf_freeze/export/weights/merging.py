"""Merging one adapter layer into its weight, by peft's arithmetic: a few rows at a time where that can be done."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ...checkpoints.files.tensor_reader import torch_dtype
from ...models.meta import without_upstream_logs
from ...models.patching import replaced
from ...models.torch_internals import own_parameters
from .values import InMemory, Values

Saved = dict[str, torch.Tensor]  # an adapter layer's own weights, by their names in it
# For each weight of a layer that has an entry for each row of the base's weight, the dimension that counts those.
_ROWS_OF_LINEAR = {"lora_B.default.weight": 0, "lora_magnitude_vector.default.weight": 0}
_ROWS_OF_EMBEDDING = {"lora_embedding_A.default": 1}
_TOKENS = "trainable_tokens_delta.default"


def attributes_changed_by(layer: nn.Module) -> list[str]:
    """Name the weights of its base layer that an adapter layer's merge writes to."""
    if hasattr(layer, "parameter_name"):
        return [layer.parameter_name]
    return ["weight", "bias"] if any(getattr(layer, "lora_bias", {}).values()) else ["weight"]


def merged(layer: Any, saved: Saved, attribute: str, start_of: Callable[[str], Values], dtype: str) -> Values:
    """Return one weight of a base layer after the merge. `start_of` gives that layer's weights, by attribute."""
    from peft.tuners.lora import Embedding, Linear

    if _TOKENS in saved:
        return _WithRows(start_of(attribute), dtype, layer.token_indices["default"], saved[_TOKENS])
    if attributes_changed_by(layer) == ["weight"]:
        is_plain_or_dora = not getattr(layer, "lora_variant", None) or layer.use_dora["default"]
        if type(layer) is Linear and is_plain_or_dora and not layer.fan_in_fan_out:
            return _MergedByRows(start_of(attribute), dtype, layer, saved, _ROWS_OF_LINEAR)
        if type(layer) is Embedding and not layer.lora_variant:
            return _MergedByRows(start_of(attribute), dtype, layer, saved, _ROWS_OF_EMBEDDING)
    weights = {name: start_of(name).whole(dtype) for name in attributes_changed_by(layer)}
    with without_upstream_logs():
        return InMemory(_merge(layer, saved, weights)[attribute])


def _merge(layer: Any, saved: Saved, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Put real weights into a layer on the meta device, have peft merge them, and return the base's."""
    base_layer = layer.get_base_layer()
    with ExitStack() as undo, torch.no_grad():
        for name, value in saved.items():
            path, _, attribute = name.rpartition(".")
            _put(layer.get_submodule(path), attribute, value, undo)
        for attribute, value in weights.items():
            _put(base_layer, attribute, value, undo)
        undo.enter_context(replaced(layer, "merged_adapters", []))
        layer.merge()
        return {attribute: getattr(base_layer, attribute).data for attribute in weights}


def _put(module: nn.Module, name: str, value: torch.Tensor, undo: ExitStack) -> None:
    """Give a module a real weight in place of its placeholder, until `undo` closes."""
    table = own_parameters(module)
    undo.callback(table.__setitem__, name, table[name])
    table[name] = nn.Parameter(value, requires_grad=False)


class _ByRows(Values):
    """A matrix of which each row is made from that row of another. It is read in whole rows."""

    def __init__(self, start: Values, dtype: str) -> None:
        super().__init__(start.shape, dtype)
        self._start = start

    def blocks(self, spans: list[range]) -> Iterator[torch.Tensor]:
        width = self.shape[1]
        for span, block in zip(spans, self._start.blocks(spans), strict=True):
            rows = block.view(-1, width).to(torch_dtype(self.dtype))
            yield self._change(rows, range(span.start // width, span.stop // width)).flatten()

    def _change(self, rows: torch.Tensor, numbers: range) -> torch.Tensor:
        raise NotImplementedError


class _MergedByRows(_ByRows):
    def __init__(self, start: Values, dtype: str, layer: nn.Module, saved: Saved, row_dims: dict[str, int]) -> None:
        super().__init__(start, dtype)
        self._layer, self._saved, self._row_dims = layer, saved, row_dims

    def _change(self, rows: torch.Tensor, numbers: range) -> torch.Tensor:
        saved = dict(self._saved)
        for name in saved.keys() & self._row_dims.keys():
            saved[name] = saved[name].narrow(self._row_dims[name], numbers.start, len(numbers))
        return _merge(self._layer, saved, {"weight": rows})["weight"]


class _WithRows(_ByRows):
    """An embedding or a head in which trainable tokens have rows of their own."""

    def __init__(self, start: Values, dtype: str, tokens: list[int], rows: torch.Tensor) -> None:
        super().__init__(start, dtype)
        self._tokens, self._rows = torch.tensor(tokens), rows

    def _change(self, rows: torch.Tensor, numbers: range) -> torch.Tensor:
        is_here = (self._tokens >= numbers.start) & (self._tokens < numbers.stop)
        rows[self._tokens[is_here] - numbers.start] = self._rows[is_here].to(rows.dtype)
        return rows
