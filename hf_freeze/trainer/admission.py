"""Whether a run's batches may be reordered: only if all the code that runs between them is known.

No attempt is made to find out what other code does. It may edit a batch, set a tensor on a layer or take gradients.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from transformers import Trainer

from ..models.known_code import can_reach, is_known, unknown_code, unknown_code_in, unknown_hook_on
from ..models.torch_internals import global_hook_tables
from ..models.tree import pretrained_models, text_config
from ..schedule.layer_chain import LayerChain
from ..schedule.layer_state import LayerState
from .internals import METHODS_APART_FROM_BATCHES, callbacks_of

_OF_TRAINING = ("training_step", "get_batch_samples", "floating_point_ops")
_OF_EVALUATION = ("prediction_step", "evaluation_loop")
_OF_BOTH = ("compute_loss", "_prepare_inputs")
_USE_A_LOSS_FUNCTION = "A loss that needs only the logits and the labels can be Trainer's compute_loss_func instead."


class Refusal(NamedTuple):
    """Why each batch pays for its own copies, as a clause, and a sentence on what would cure that."""

    cause: str
    cure: str


def refusal_of_trainer(trainer: Trainer, is_training: bool) -> Refusal | None:
    """What is not known of the Trainer's methods, its callbacks and its loss function, or None."""
    for name, method in _methods_that_may_differ(trainer):
        is_idle = name in METHODS_APART_FROM_BATCHES or name in (_OF_EVALUATION if is_training else _OF_TRAINING)
        if not is_idle and (code := unknown_code([method])):
            cure = _USE_A_LOSS_FUNCTION if name == "compute_loss" else "A callback such as on_step_end may do its job."
            return Refusal(f"Trainer's {name} is code of your own ({code})", cure)

    accumulates = trainer.args.gradient_accumulation_steps > 1
    event, later = ("on_substep_end", "on_step_end") if is_training else ("on_prediction_step", "on_evaluate")
    if (accumulates or not is_training) and (code := unknown_code(getattr(c, event) for c in callbacks_of(trainer))):
        return Refusal(f"a callback of your own has {event} ({code})", f"Do that work in {later}.")

    # ms-swift gives a loss function the Trainer too.
    is_given_trainer = any(kind.__module__.startswith("swift.") for kind in type(trainer).__mro__)
    of_models = [vars(model).get("_loss_function") for model in pretrained_models(trainer.model).values()]
    for function in (trainer.compute_loss_func, trainer.label_smoother, *of_models):
        code = unknown_code([type(function) if isinstance(function, nn.Module) else function])
        if code and (is_given_trainer or _can_reach_model(function, trainer)):
            cure = "Let it use only the logits and the labels that it is given."
            return Refusal(f"your loss function can reach the model ({code})", cure)
        if code and _returns_kv_cache(trainer.model, is_training):
            return Refusal(f"your loss function is given past_key_values ({code})", "Set config.use_cache = False.")
    return None


def refusal_of_model(model: nn.Module, chain: LayerChain, state: LayerState) -> Refusal | None:
    """What is not known of the model's modules and hooks, or None. `state` is that of the chain of all its layers."""
    of_every_module = [hook for table in global_hook_tables() for hook in table.values()]
    code = state.unknown_code or unknown_code_in(list(_modules_outside(model, set(chain.layers))))
    code = code or unknown_code(of_every_module) or unknown_hook_on(state.tensors)
    if code is None:
        return None
    cure = "Without that module, hook or wrapper, the micro-batches would share each copy."
    return Refusal(f"the model runs code of your own ({code})", cure)


def _methods_that_may_differ(trainer: Trainer) -> Iterator[tuple[str, object]]:
    """Yield each method that a library's Trainer calls and that is defined elsewhere too, and the usual targets."""
    known = [kind for kind in type(trainer).__mro__ if is_known(kind.__module__)]
    for owner in (trainer, *type(trainer).__mro__):
        for name, value in vars(owner).items():
            is_target = name in (*_OF_TRAINING, *_OF_EVALUATION, *_OF_BOTH)
            if is_target or (owner not in known and any(callable(vars(kind).get(name)) for kind in known)):
                yield name, getattr(value, "__func__", value)
    yield "backward", trainer.accelerator.backward


def _returns_kv_cache(model: nn.Module, is_training: bool) -> bool:
    is_checkpointed = is_training and getattr(model, "is_gradient_checkpointing", False)
    return bool(getattr(text_config(model), "use_cache", False)) and not is_checkpointed


def _can_reach_model(function: object, trainer: Trainer) -> bool:
    parts = {id(part) for part in (trainer, *trainer.model.modules(), *trainer.model.parameters())}
    return can_reach(function, lambda item: id(item) in parts)


def _modules_outside(module: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in layers:
        yield module
        for child in module.children():
            yield from _modules_outside(child, layers)
