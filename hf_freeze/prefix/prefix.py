"""The frozen layers as one function of the tokens: when they are one, and how to skip them given their output."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..freezing.selection import Selection
from ..models.torch_internals import around_call
from ..models.tree import hidden_state, lineage, modules_by_path, tensors_in, text_config
from ..text import some

_EXTRA_OUTPUTS = ("output_router_logits", "output_hidden_states", "output_attentions")
_KEYED_INPUTS = ("input_ids", "attention_mask", "position_ids")
# Inputs that the layers never read.
_LOSS_INPUTS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")


def why_impure(model: nn.Module, selection: Selection) -> str | None:
    config = text_config(modules_by_path(model)[selection.stack.model_path])
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if not selection.n:
        return "no layer is frozen"
    if selection.trainable_upstream:
        return f"{some(selection.trainable_upstream, 1)} trains upstream of the boundary"
    if len(selection.stack.layers[0]) > 1:
        return "a layer of this model is several modules"
    if getattr(config, "num_kv_shared_layers", 0):
        return "later layers reuse the keys and values of earlier ones"
    if any(kind in str(rope) for kind in ("dynamic", "longrope")) or getattr(config, "use_dynamic_ntk", False):
        return "the rotary embedding depends on the longest sample in the batch"
    return None


def why_not_this_call(inputs: dict[str, Any], config: Any) -> str | None:
    for name in _EXTRA_OUTPUTS:
        if inputs.get(name) or (inputs.get(name) is None and getattr(config, name, False)):
            return f"{name} needs more from the frozen layers than their last hidden state"
    ids = inputs.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        return "the decoder is given embeddings (images, a soft prompt) and not only token ids"
    for name, value in inputs.items():
        if name in _KEYED_INPUTS and value is not None and (value.ndim != 2 or value.shape[1] != ids.shape[1]):
            return f"{name} is not one value a token"
        is_cache = hasattr(value, "get_seq_length") or hasattr(value, "conv_states")
        if name not in _KEYED_INPUTS + _LOSS_INPUTS and (any(True for _ in tensors_in(value)) or is_cache):
            return f"the decoder also takes {name}"
    return "a key-value cache is asked for" if inputs.get("use_cache") and not torch.is_grad_enabled() else None


def prefix_paths(selection: Selection) -> list[str]:
    return [*selection.stack.feeders, *(path for paths in selection.stack.layers[: selection.n] for path in paths)]


@dataclass
class Observed:
    """What one real pass through the prefix showed."""

    calls: int = 0
    output: torch.Tensor | None = None
    impurity: str | None = None


class Prefix:
    def __init__(self, model: nn.Module, selection: Selection) -> None:
        modules = modules_by_path(model)
        self.layers = list(modules[selection.stack.path].children())[: selection.n]
        callers = [modules[path] for path in lineage(selection.stack.path)[::-1]]
        self.decoder = next((m for m in callers if "input_ids" in inspect.signature(m.forward).parameters), callers[0])
        self.input_names = list(inspect.signature(self.decoder.forward).parameters)
        self.weights = [w for path in prefix_paths(selection) if path in modules for w in modules[path].parameters()]
        self._output_forms: dict[tuple[bool, int], int | None] = {}

    @contextmanager
    def _routed(self, through: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for index, layer in enumerate(self.layers):
                undo.enter_context(around_call(layer, partial(through, index)))
            yield

    def skipped(self, output: Callable[[torch.device], torch.Tensor]) -> Any:
        """For one call of the decoder, once a real pass has shown the form of each layer's result."""

        def skip(index: int, _call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hidden = hidden_state((args, kwargs))
            assert hidden is not None
            hidden = output(hidden.device) if index == len(self.layers) - 1 else hidden
            form = self._output_forms[self.decoder.training, index]
            return hidden if form is None else (hidden, *[None] * (form - 1))

        return self._routed(skip)

    @contextmanager
    def observed(self, ids: torch.Tensor) -> Iterator[Observed]:
        """For one call of the decoder, in which the layers really run."""
        seen, random_state = Observed(), _random_state(ids.device)

        def run(index: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            shared = [value for value in (*args, *kwargs.values()) if isinstance(value, (dict, list))]
            contents = list(map(id, tensors_in(shared)))
            output = call(*args, **kwargs)
            is_sequence = isinstance(output, (tuple, list))
            first, *rest = output if is_sequence else [output]
            self._output_forms[self.decoder.training, index] = len(output) if is_sequence else None
            seen.calls += 1
            if any(item is not None for item in rest) or contents != list(map(id, tensors_in(shared))):
                seen.impurity = "more than the hidden state leaves a frozen layer"
            elif not isinstance(first, torch.Tensor) or first.ndim != 3 or first.shape[:2] != ids.shape:
                seen.impurity = "the hidden state is not laid out as batch, sequence, features"
            elif first.requires_grad:
                seen.impurity = "something upstream needs a gradient"
            elif index == len(self.layers) - 1:
                seen.output = first.clone()  # a later layer may write to it
                if not all(map(torch.equal, random_state, _random_state(ids.device))):
                    seen.impurity = "the frozen prefix is random (dropout, NEFTune or router jitter)"
            return output

        with self._routed(run):
            yield seen
        if seen.calls != len(self.layers):
            seen.impurity = seen.impurity or "the frozen layers do not run exactly once each"


def _random_state(device: torch.device) -> list[torch.Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]
