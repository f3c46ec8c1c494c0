"""Logits from hidden states, a few at a time. So a base can leave memory, and only its head and those states stay."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..findings import FreezeError
from ..models.lazy_weight import value_of

Finish = Callable[[torch.Tensor], torch.Tensor]
_TOLERANCE = 0.02  # of the largest logit, since the model may have computed in 16 bits


@dataclass(frozen=True)
class Head:
    """A model's head, and what the model does to that output."""

    module: nn.Module
    finish: Finish
    width: int  # of the logits

    def log_probabilities(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.finish(self.module(hidden)[:, : self.width].float()).log_softmax(-1)

    def apart_from_its_model(self) -> "Head":
        """Return one with weights of its own, which keep no file mapped."""
        copies = {
            id(weight): nn.Parameter(value_of(weight).detach().clone(), False) for weight in self.module.parameters()
        }
        return replace(self, module=deepcopy(self.module, copies))


def hidden_states(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, Head]:
    """Run the model, and return the input of its head for each token, with that head. No logits are kept."""
    module = model.get_output_embeddings()
    if module is None:
        raise FreezeError(f"A {type(model).__name__} has no head that predicts tokens, so it cannot be compared.")
    seen: dict[str, torch.Tensor] = {}

    def only_first_token(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        seen["hidden"] = inputs[0]
        return (inputs[0][:, :1],)

    def keep_output(_: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        seen["output"] = output.float().clone()

    with module.register_forward_pre_hook(only_first_token), module.register_forward_hook(keep_output):
        logits = model(input_ids=ids, use_cache=False).logits.float()
    if not seen or seen["hidden"].shape[:2] != ids.shape:
        raise FreezeError(
            f"A {type(model).__name__} does not give its head one state a token, so it cannot be compared."
        )
    width = logits.shape[-1]
    return seen["hidden"], Head(module, _finish_of(model, seen["output"][..., :width], logits), width)


def _finish_of(model: Any, output: torch.Tensor, logits: torch.Tensor) -> Finish:
    """Return that of the known steps which makes these logits of the head's output: none, a soft cap, or a factor."""
    if output.equal(logits) and not _soft_cap(model) or not logits.isfinite().all():
        return lambda values: values
    cap = _soft_cap(model)
    factor = float((logits * output).sum() / output.square().sum())
    finish: Finish = (lambda values: cap * torch.tanh(values / cap)) if cap else (lambda values: factor * values)
    if (finish(output) - logits).abs().max() > _TOLERANCE * logits.abs().max():
        raise FreezeError(f"A {type(model).__name__} changes its logits in a way of its own, so it cannot be compared.")
    return finish


def _soft_cap(model: Any) -> float:
    config = model.config.get_text_config()
    names = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    return next(filter(None, (getattr(config, name, None) for name in names)), 0)
