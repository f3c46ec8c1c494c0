"""Stepping the user's own optimizer in fp32, a part at a time, for weights that are held in bf16."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from ..config.stepping import Stepping, stepping_by_class
from ..engines.tensors import local_tensor
from ..models.torch_internals import run_hook_first, run_hook_last, step_without_hooks
from .stochastic_rounding import NOISE_PERIOD, StochasticRounding

# With Adam a part takes 16 bytes an element. Smaller parts would keep a GPU waiting for Python.
PART_ELEMENTS = 512 * NOISE_PERIOD
State = dict[str, Any]  # what an optimizer keeps for one weight


def stepping_of(optimizer: Optimizer) -> Stepping:
    """Classify an optimizer that exists."""
    return stepping_by_class(type(optimizer), {**vars(optimizer), **getattr(optimizer, "defaults", {})})


@dataclass(frozen=True)
class _Piece:
    """A weight, or a run of its elements, as it is before the step."""

    weight: torch.Tensor
    gradient: torch.Tensor
    state: State
    key: str  # of its noise
    elements: slice | None = None  # None for the whole weight

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """This piece of the weight, or of a tensor that goes with it."""
        local = local_tensor(tensor)
        return local if self.elements is None else local.view(-1)[self.elements]

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous fp32 copy of that."""
        piece = self.of(tensor)
        if piece.is_sparse:
            return piece.float()
        return piece.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


class SteppingInParts:
    """While it is entered, the optimizer's step() computes in fp32 for bf16 weights, and rounds stochastically.

    The usual step runs first, and finds no gradient on those weights. Then each part gets fp32 stand-ins, which take
    the weights' places in the groups. So the user's hooks and scheduler see one step, and state_dict() is as ever.
    """

    def __init__(self, optimizer: Optimizer, name_step: Callable[[], str]) -> None:
        """`name_step` gives a text that differs from step to step, and is the same on all ranks and after a resume."""
        self._optimizer = optimizer
        self._name_step = name_step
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
        self._before_step = self._undo.enter_context(optimizer.register_step_pre_hook(self._take_bf16_gradients))
        run_hook_first(self._undo.enter_context(optimizer.register_step_post_hook(self._step_bf16_weights)))
        self._undo.callback(self._return_gradients)  # if a step has failed

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def stay_inside_other_hooks(self) -> None:
        """Let a hook that has been added since see the gradients too."""
        run_hook_last(self._before_step)

    def _weights(self) -> list[torch.Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]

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

    def _take_bf16_gradients(self, *_: object) -> None:
        self._take_gradients([weight for weight in self._weights() if weight.dtype == torch.bfloat16])

    @torch.no_grad()
    def _step_bf16_weights(self, *_: object) -> None:
        parts = list(_in_parts(self._pieces()))
        self._take_gradients(self._weights())  # those that the usual step has used
        for part in parts:
            self._step(part)
        self._return_gradients()

    def _pieces(self) -> Iterator[_Piece]:
        """Yield each weight whose gradient was taken: whole, or in slices if it is larger than a part."""
        step_name = self._name_step()
        for position, weight in enumerate(self._weights()):
            if weight not in self._taken:
                continue
            gradient, state = self._taken[weight], dict(self._optimizer.state.get(weight, {}))
            key, n_elements = f"{step_name} {position}", local_tensor(weight).numel()
            if not (self._can_slice and n_elements > PART_ELEMENTS and _are_flat(weight, gradient, *state.values())):
                yield _Piece(weight, gradient, state, key)
                continue
            for start in range(0, n_elements, PART_ELEMENTS):
                yield _Piece(weight, gradient, state, key, slice(start, start + PART_ELEMENTS))

    def _step(self, part: list[_Piece]) -> None:
        """Step the stand-ins of one part, and round the results into the weights and their state."""
        optimizer = self._optimizer
        stand_ins = {piece.weight: self._stand_in(piece) for piece in part}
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
            self._write_back(piece, stand_ins[piece.weight], state)

    def _stand_in(self, piece: _Piece) -> torch.Tensor:
        """Make a piece's fp32 copy, with its gradient, and give it the piece's state in the optimizer."""
        stand_in = piece.widened(piece.weight)
        stand_in.grad = piece.widened(piece.gradient)
        state = self._optimizer.state[stand_in]
        for name, value in piece.state.items():
            if self._is_held_in_bf16(name, value):
                value = piece.widened(value)
            elif piece.elements and isinstance(value, torch.Tensor):
                value = value.clone()  # each slice counts the same step
            state[name] = value
        return stand_in

    def _write_back(self, piece: _Piece, stand_in: torch.Tensor, new_state: State) -> None:
        self._rounding.round_into(piece.of(piece.weight), stand_in, piece.key)
        for name, value in new_state.items():
            state = self._optimizer.state[piece.weight]
            if not self._is_held_in_bf16(name, value):
                state[name] = value
                continue
            if getattr(state.get(name), "dtype", None) != torch.bfloat16:
                model = piece.weight if value.shape == stand_in.shape else value
                state[name] = torch.empty_like(model, dtype=torch.bfloat16)
            # A NaN in the state has reached the weight, and stays there.
            self._rounding.round_into(piece.of(state[name]), value.contiguous(), f"{piece.key} {name}", keeps_nan=False)

    def _is_held_in_bf16(self, name: str, value: object) -> bool:
        """Whether an entry of the state is held in the weight's dtype: any that torch would cast to it on a resume."""
        if self._has_own_state or name == "step" or not isinstance(value, torch.Tensor):
            return False
        return value.is_floating_point() and not value.is_sparse


def _are_flat(*values: object) -> bool:
    """Whether each tensor among the values can be sliced as one run of elements."""
    tensors = [local_tensor(value) for value in values if isinstance(value, torch.Tensor)]
    return all(not tensor.is_sparse and tensor.is_contiguous() for tensor in tensors)


def _in_parts(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    """Group consecutive pieces into parts of at most PART_ELEMENTS. A larger piece is a part by itself."""
    part: list[_Piece] = []
    n_elements = 0
    for piece in pieces:
        size = piece.of(piece.weight).numel()
        if part and n_elements + size > PART_ELEMENTS:
            yield part
            part, n_elements = [], 0
        part.append(piece)
        n_elements += size
    if part:
        yield part
