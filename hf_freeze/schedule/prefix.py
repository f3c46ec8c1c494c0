"""The frozen layers as one function of the tokens: when they are one, and how to skip them given their output."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ..freezing.selection import Selection
from ..models.torch_internals import around_call, write_count
from ..models.tree import hidden_state, is_kv_cache, is_within, lineage, modules_by_path, tensors_in, text_config
from ..text import some
from .calls import UnsafeCall, users_hooks


def why_impure(model: nn.Module, selection: Selection) -> str | None:
    config = text_config(modules_by_path(model)[selection.stack.model_path])
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if not selection.n:
        return "the first layer trains" if selection.freezes_input else "no layer is frozen"
    if selection.trainable_upstream:
        return f"{some(selection.trainable_upstream, 1)} trains upstream of the boundary"
    if len(selection.stack.layers[0]) > 1:
        return "a layer of this model is several modules"
    if getattr(config, "num_kv_shared_layers", 0):
        return "later layers reuse the keys and values of earlier ones"
    if any(kind in str(rope) for kind in ("dynamic", "longrope")) or getattr(config, "use_dynamic_ntk", False):
        return "the rotary embedding depends on the longest sample in the batch"
    return None


def prefix_paths(selection: Selection) -> list[str]:
    return [*selection.stack.feeders, *(path for paths in selection.stack.layers[: selection.n] for path in paths)]


@dataclass
class Observed:
    """What one real pass through the prefix showed."""

    calls: int = 0
    output: torch.Tensor | None = None
    impurity: str | None = None
    leaks: bool = False  # from one packed sample into the next


class _AtBoundary(Exception):
    pass


_HIDDEN = object()


@dataclass
class Captured:
    """One batch on its way through the prefix, with each layer's own arguments: masks differ by the kind of layer."""

    hidden: Any = None
    calls: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)

    @property
    def n_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in {self.hidden, *tensors_in([call[1:] for call in self.calls])})

    def advance(self, index: int) -> None:
        def filled(value: Any) -> Any:
            return self.hidden if value is _HIDDEN else value

        call, args, kwargs = self.calls[index]
        self.hidden = hidden_state(call(*map(filled, args), **{name: filled(value) for name, value in kwargs.items()}))


class Prefix:
    def __init__(self, model: nn.Module, selection: Selection) -> None:
        modules = modules_by_path(model)
        self.layers = list(modules[selection.stack.path].children())[: selection.n]
        callers = [modules[path] for path in lineage(selection.stack.path)[::-1]]
        self.decoder = next((m for m in callers if "input_ids" in inspect.signature(m.forward).parameters), callers[0])
        self.input_names = list(inspect.signature(self.decoder.forward).parameters)
        self.homes = [modules[path] for path in prefix_paths(selection) if path in modules]
        # Beside them, what their parent computes for them from no weights, such as the rotary embedding.
        parent = lineage(selection.stack.path)[-1]
        beside = (
            m for path, m in modules.items() if is_within(path, parent) and not is_within(path, selection.stack.path)
        )
        self.homes += [m for m in beside if next(m.buffers(), None) is not None and next(m.parameters(), None) is None]
        self.parent = modules[parent]
        self._output_forms: dict[tuple[bool, int], int | None] = {}

    def parts(self) -> list[nn.Module]:
        return [part for home in self.homes for part in home.modules()]

    def tensors(self) -> list[torch.Tensor]:
        owned = (tensor for home in self.homes for tensor in (*home.parameters(), *home.buffers()))
        return [*owned, *self.parent.buffers(recurse=False)]

    @contextmanager
    def _routed(self, through: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for index, layer in enumerate(self.layers):
                undo.enter_context(around_call(layer, partial(through, index)))
            yield

    def skipped(self, output: torch.Tensor) -> Any:
        """For one call of the decoder, once a real pass has shown the form of each layer's result."""

        def skip(index: int, _call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hidden = hidden_state((args, kwargs))
            assert hidden is not None
            if index == len(self.layers) - 1:
                hidden = output.to(hidden.device, non_blocking=True, copy=True)  # a later layer may write to it
            form = self._output_forms[self.decoder.training, index]
            return hidden if form is None else (hidden, *[None] * (form - 1))

        return self._routed(skip)

    def capture(self, inputs: dict[str, Any]) -> "Captured":
        """Call the decoder as far as the boundary, with layers that only note what they are given."""
        captured, writes = Captured(), []

        def note(index: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hidden = hidden_state((args, kwargs))
            writes.append(write_count(hidden))
            if index != len(captured.calls) or (index and (hidden is not captured.hidden or writes[-1] != writes[0])):
                raise UnsafeCall("the model computes something between its layers")

            def noted(value: Any) -> Any:
                # A key-value cache would grow by every layer of every batch in a window.
                return _HIDDEN if value is hidden else None if is_kv_cache(value) else value

            captured.calls.append(
                (call, tuple(map(noted, args)), {name: noted(value) for name, value in kwargs.items()})
            )
            captured.hidden, form = hidden, self._output_forms[self.decoder.training, index]
            if index == len(self.layers) - 1:
                raise _AtBoundary
            return hidden if form is None else (hidden, *[None] * (form - 1))

        with self._routed(note), suppress(_AtBoundary):
            self.decoder.forward(**inputs)
        return captured

    @contextmanager
    def observed(self, ids: torch.Tensor, probe: tuple[int, int] | None = None) -> Iterator[Observed]:
        """For one call of the decoder, in which the layers really run.

        `probe` is a row and the end of its first sample. Each layer then runs once more with that sample changed.
        """
        seen, random_state = Observed(), _random_state(ids.device)

        def run(index: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            shared = [value for value in (*args, *kwargs.values()) if isinstance(value, (dict, list))]
            contents = list(map(id, tensors_in(shared)))
            disturbed = _run_disturbed(call, args, kwargs, *probe) if probe else None
            output = call(*args, **kwargs)
            is_sequence = isinstance(output, (tuple, list))
            first, *rest = output if is_sequence else [output]
            self._output_forms[self.decoder.training, index] = len(output) if is_sequence else None
            seen.calls += 1
            if probe and disturbed is not None and first.shape[:2] == ids.shape:
                seen.leaks |= _differs(*(hidden[probe[0], probe[1] :] for hidden in (disturbed, first)))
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

        def watch(hook: Callable[..., Any], *args: Any) -> Any:
            writes = list(map(write_count, tensors_in(args)))
            result = hook(*args)
            if result is not None or writes != list(map(write_count, tensors_in(args))):
                seen.impurity = "a hook of your own changes what a frozen layer computes"
            return result

        with self._routed(run), ExitStack() as undo:
            for table, key in users_hooks(self.parts()):
                undo.callback(_put_back, table, key, table[key])
                table[key] = partial(watch, table[key])
            yield seen
        if seen.calls != len(self.layers):
            seen.impurity = seen.impurity or "the frozen layers do not run exactly once each"


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:  # it may have removed itself
        table[key] = hook


def _run_disturbed(call: Callable[..., Any], args: Any, kwargs: Any, row: int, end: int) -> Any:
    hidden = hidden_state((args, kwargs))
    assert hidden is not None
    changed = hidden.clone()
    if changed.ndim == 3 and row < len(changed):
        changed[row, :end] *= -1

    def stand_in(value: Any) -> Any:
        return changed if value is hidden else None if is_kv_cache(value) else value

    with torch.random.fork_rng([] if hidden.is_cpu else [hidden.device]):
        return hidden_state(call(*map(stand_in, args), **{name: stand_in(value) for name, value in kwargs.items()}))


def _differs(disturbed: torch.Tensor, real: torch.Tensor) -> bool:
    """By more than the last bits, which change when an expert gets other tokens."""
    tolerance = 1e-4 if computes_exactly(real) else 2e-2
    return not bool((relative_errors(disturbed, real) <= tolerance).all())


def computes_exactly(hidden: torch.Tensor) -> bool:
    is_tf32 = hidden.is_cuda and torch.get_float32_matmul_precision() != "highest"  # no more bits than fp16 has
    return hidden.dtype == torch.float32 and not torch.is_autocast_enabled(hidden.device.type) and not is_tf32


def relative_errors(other: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Of each token."""
    error = (other.to(real.device).float() - real.float()).norm(dim=-1)
    return error / real.float().norm(dim=-1).clamp(min=1e-12)


def is_close(stored: torch.Tensor, fresh: torch.Tensor) -> bool:
    """Other padding changes the order of sums, and with it the last bits."""
    if stored.shape != fresh.shape or stored.dtype != fresh.dtype:
        return False
    return bool(relative_errors(stored, fresh).mean() <= (1e-3 if computes_exactly(fresh) else 5e-2))


def _random_state(device: torch.device) -> list[torch.Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]
