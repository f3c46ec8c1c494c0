"""Stepping the user's own optimizer a part at a time: in fp32 for bf16 weights, and on the device for the host's."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from ..config.stepping import Stepping, stepping_by_class
from ..models.patching import around, replaced
from ..models.torch_internals import run_hook_first, run_hook_last, step_without_hooks
from ..storage.link import Link
from .host_state import HostState, is_large_state
from .pieces import Piece, State, in_parts, part_size
from .round_trips import Visit, visit_in_turn
from .stochastic_rounding import StochasticRounding

_WEIGHT, _GRADIENT = object(), object()  # beside the names of a piece's state


def stepping_of(optimizer: Optimizer) -> Stepping:
    """Classify an optimizer that exists."""
    return stepping_by_class(type(optimizer), {**vars(optimizer), **getattr(optimizer, "defaults", {})})


class SteppingInParts:
    """While it is entered, the optimizer's step() works on stand-ins for some weights.

    The usual step runs first, and finds no gradient on those weights. Then each part gets its stand-ins, which take
    the weights' places in the groups. So the user's hooks and scheduler see one step, and state_dict() is as ever.
    """

    def __init__(
        self, optimizer: Optimizer, name_step: Callable[[], str] | None, host: HostState | None = None
    ) -> None:
        """With `name_step`, bf16 weights are stepped in fp32 and rounded stochastically.

        It gives a text that differs from step to step, and is the same on all ranks and after a resume.
        """
        self._optimizer, self._name_step = optimizer, name_step
        self._host = host or HostState(Link(torch.device("cpu")), (), ())
        self._part_size = part_size(sum(weight.numel() for weight in self._host.with_state))
        self._can_slice = stepping_of(optimizer) is Stepping.ELEMENTS
        # bitsandbytes holds its state in a form of its own, whatever the weight's dtype.
        self._has_own_state = hasattr(optimizer, "mng")
        self._rounding = StochasticRounding()
        self._taken: dict[torch.Tensor, torch.Tensor] = {}  # gradients, by weight
        self._undo = ExitStack()

    def __enter__(self) -> None:
        optimizer = self._optimizer
        if self._has_own_state:
            optimizer.mng.register_parameters(optimizer.param_groups)  # or a stand-in would miss its weight's overrides
        if self._has_own_state and self._host.with_state:  # it must leave the place of its state to us
            self._undo.enter_context(replaced(optimizer, "is_paged", False))
            self._undo.enter_context(around(optimizer, "to_gpu", lambda _original: None))
        self._before_step = self._undo.enter_context(optimizer.register_step_pre_hook(self._take_our_gradients))
        run_hook_first(self._undo.enter_context(optimizer.register_step_post_hook(self._step_our_weights)))
        self._undo.callback(self._return_gradients)  # if a step has failed

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def stay_inside_other_hooks(self) -> None:
        """Let a hook that has been added since see the gradients too."""
        run_hook_last(self._before_step)

    def _weights(self) -> list[torch.Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]

    def _is_rounded(self, weight: torch.Tensor) -> bool:
        return self._name_step is not None and weight.dtype == torch.bfloat16

    def _take_gradients(self, weights: list[torch.Tensor]) -> None:
        """Hide these weights from step(), which passes over any that has no gradient."""
        for weight in weights:
            if weight.grad is not None:
                self._taken[weight] = weight.grad
                weight.grad = None

    def _return_gradients(self) -> None:
        while self._taken:
            weight, gradient = self._taken.popitem()
            weight.grad = gradient

    def _take_our_gradients(self, *_: object) -> None:
        self._take_gradients([w for w in self._weights() if self._is_rounded(w) or w in self._host.with_state])

    @torch.no_grad()
    def _step_our_weights(self, *_: object) -> None:
        if self._host.with_state:
            self._host.settle(self._optimizer)
        parts = list(in_parts(self._pieces(), self._part_size))
        self._take_gradients(self._weights())  # those that the usual step has used
        groups = [dict(item for piece in part for item in self._on_host(piece)) for part in parts]
        visit_in_turn(groups, self._host.link, lambda index, visit: self._step(parts[index], visit))
        self._return_gradients()

    def _pieces(self) -> Iterator[Piece]:
        """Yield each weight whose gradient was taken: whole, or in slices if it is larger than a part."""
        step_name = self._name_step() if self._name_step else ""
        for position, weight in enumerate(self._weights()):
            if weight in self._taken:
                state = dict(self._optimizer.state.get(weight, {}))
                whole = Piece(weight, self._taken[weight], state, f"{step_name} {position}", self._is_rounded(weight))
                yield from whole.in_slices(self._part_size) if self._can_slice else [whole]

    def _on_host(self, piece: Piece) -> Iterator[tuple[Hashable, torch.Tensor]]:
        """Yield what has to be copied to the device for a piece, each with the key by which `_stand_in` asks for it."""
        if piece.weight in self._host.weights:
            yield (piece, _WEIGHT), piece.of(piece.weight)
            yield (piece, _GRADIENT), piece.of(piece.gradient)
        for name, value in piece.state.items() if piece.weight in self._host.with_state else ():
            if is_large_state(name, value):
                yield (piece, name), piece.of(value)

    def _step(self, part: list[Piece], visit: Visit) -> None:
        """Step the stand-ins of one part, and put the results into the weights and their state."""
        optimizer = self._optimizer
        stand_ins = {piece.weight: self._stand_in(piece, visit) for piece in part}
        members = [group["params"] for group in optimizer.param_groups]
        try:
            for group in optimizer.param_groups:
                group["params"] = [stand_ins.get(weight, weight) for weight in group["params"]]
            step_without_hooks(optimizer)
        finally:
            for group, weights in zip(optimizer.param_groups, members, strict=True):
                group["params"] = weights
            states = [optimizer.state.pop(stand_in) for stand_in in stand_ins.values()]
        for piece, state in zip(part, states, strict=True):
            self._write_weight(piece, stand_ins[piece.weight], visit)
            self._write_state(piece, stand_ins[piece.weight], state, visit)

    def _stand_in(self, piece: Piece, visit: Visit) -> torch.Tensor:
        """Make a piece's tensor on the device, with its gradient, and give it the piece's state in the optimizer."""

        def on_device(name: Hashable, whole: torch.Tensor, widens: bool) -> torch.Tensor:
            tensor = visit.on_device.pop((piece, name)) if (piece, name) in visit.on_device else piece.of(whole)
            return _widened(tensor) if widens else tensor.detach()

        stand_in = on_device(_WEIGHT, piece.weight, piece.is_rounded)
        stand_in.grad = on_device(_GRADIENT, piece.gradient, piece.is_rounded)
        state = self._optimizer.state[stand_in]
        for name, value in piece.state.items():
            if self._is_held_in_bf16(piece, name, value) or (piece, name) in visit.on_device:
                value = on_device(name, value, self._is_held_in_bf16(piece, name, value))
            elif piece.elements and isinstance(value, torch.Tensor):
                value = value.clone()  # each slice counts the same step
            state[name] = value
        return stand_in

    def _write_weight(self, piece: Piece, stand_in: torch.Tensor, visit: Visit) -> None:
        home, is_on_host = piece.of(piece.weight), piece.weight in self._host.weights
        result = stand_in  # which is the weight itself, if that is on the device and is not rounded
        if piece.is_rounded:
            result = torch.empty_like(stand_in, dtype=torch.bfloat16) if is_on_host else home
            self._rounding.round_into(result, stand_in, piece.key)
        if is_on_host:
            visit.send_back(home, result)

    def _write_state(self, piece: Piece, stand_in: torch.Tensor, new_state: State, visit: Visit) -> None:
        is_on_host = piece.weight in self._host.with_state
        for name, value in new_state.items():
            state, is_rounded = self._optimizer.state[piece.weight], self._is_held_in_bf16(piece, name, value)
            if not (is_rounded or (is_on_host and is_large_state(name, value))):
                state[name] = value
                continue
            dtype = torch.bfloat16 if is_rounded else value.dtype
            if getattr(state.get(name), "dtype", None) != dtype:
                like = piece.weight if value.shape == stand_in.shape else value
                state[name] = (
                    self._host.new_home(like.shape, dtype) if is_on_host else torch.empty_like(like, dtype=dtype)
                )
            home, result = piece.of(state[name]), value
            if value.shape != stand_in.shape:
                result = value.clone()  # the next part may use the same tensor, as with bitsandbytes' tables
            if is_rounded:
                result = torch.empty(value.shape, dtype=dtype, device=stand_in.device) if is_on_host else home
                # A NaN in the state has reached the weight, and stays there.
                self._rounding.round_into(result, value.contiguous(), f"{piece.key} {name}", keeps_nan=False)
            if is_on_host:
                visit.send_back(home, result)

    def _is_held_in_bf16(self, piece: Piece, name: str, value: Any) -> bool:
        """Whether an entry of the state is held in the weight's dtype: any that torch would cast to it on a resume."""
        is_cast = is_large_state(name, value) and value.is_floating_point()
        return piece.is_rounded and is_cast and not self._has_own_state


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy in fp32."""
    if tensor.is_sparse:
        return tensor.float()
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
