"""What is known of how a Trainer computes its loss, evaluates and saves, which a subclass may have changed."""

import re
import sys

from torch import nn
from transformers.trainer import Trainer

from ..models.adapters import has_adapters
from ..models.known_code import is_known
from ..models.tree import pretrained_models
from .internals import STEPS, callbacks_of

_SFT = "trl.trainer.sft_trainer"
_PLAIN_TRAINERS = {"transformers.trainer", "transformers.trainer_seq2seq", _SFT}
# The losses in these modules read the logits only where there is a label or a mask, and nothing else.
_KNOWN_LOSSES = ("transformers.", "peft.", _SFT, "trl.trainer.dpo_trainer")
# A method with such a name may compute a loss.
_LOSS_METHOD = re.compile("loss|forward|_step$")
_LOSS_ATTRIBUTES = ("compute_loss", "compute_loss_func", "_loss_function")


class TrainerBehaviour:
    """Questions about one Trainer's class, its model's and its callbacks'."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._modules = {kind.__module__ for kind in type(trainer).__mro__}
        # Asked now, since our own wrappers will be attributes too.
        self._is_loss_assigned = "compute_loss" in vars(trainer)

    @property
    def is_sft(self) -> bool:
        return _SFT in self._modules

    # The loss

    @property
    def has_known_loss(self) -> bool:
        """Whether no code of the user's computes the loss. Ask before the loss is wrapped."""
        return _has_known_loss(self._trainer) and self._has_models_known_loss

    @property
    def _has_models_known_loss(self) -> bool:
        model = self._trainer.model
        return all(map(_has_known_loss, (model, *pretrained_models(model).values())))

    @property
    def has_plain_loss(self) -> bool:
        """Whether compute_loss is Trainer's or SFTTrainer's, which give the model the batch as it is."""
        return not self._is_loss_assigned and self._defining_modules("compute_loss") <= _PLAIN_TRAINERS

    @property
    def may_use_models_loss(self) -> bool:
        """Whether the loss may be that of transformers' own model for its labels."""
        is_other_task = any(module.startswith("trl.") for module in self._modules) and not self.is_sft
        return not is_other_task and not self._trainer.compute_loss_func and self._has_models_known_loss

    @property
    def scales_own_loss(self) -> bool:
        """Whether a loss of the user's is given num_items_in_batch, and Trainer leaves it to divide by that."""
        trainer = self._trainer
        in_libraries = all(
            name.startswith(("transformers.", "trl.")) for name in self._defining_modules("compute_loss")
        )
        if in_libraries and not self._is_loss_assigned and not trainer.compute_loss_func:
            return False
        if not self.has_known_training_step or getattr(trainer, "loss_is_scaled_for_ga", None) is not None:
            return False
        return bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)

    @property
    def chunks_its_loss(self) -> bool:
        """Whether the loss is computed without the full logits, as by TRL's chunked or fused losses."""
        args = self._trainer.args
        if self._trainer.compute_loss_func or args.label_smoothing_factor:
            return False
        if getattr(args, "loss_type", "") == "chunked_nll":
            return True
        return any(hasattr(sys.modules.get(module), "add_fused_lm_head") for module in self._modules)

    # The step

    @property
    def has_known_training_step(self) -> bool:
        """Whether no class of the user's has its own training_step, which might read the gradients."""
        return all(module.startswith(("transformers.", "trl.")) for module in self._defining_modules("training_step"))

    @property
    def clips_its_own_way(self) -> bool:
        """Whether anything but Trainer's own code may run between a step's last backward pass and its clipping."""
        methods = ("_clip_grad_norm", "_get_grad_norm", "_inner_training_loop")
        is_patched = not vars(self._trainer).keys().isdisjoint(methods[:2])
        has_no_clipping = not self._trainer.args.max_grad_norm  # so that a callback's may be the first
        return is_patched or has_no_clipping or not self._defining_modules(*methods) <= _PLAIN_TRAINERS

    @property
    def makes_own_optimizer(self) -> bool:
        """Whether code of the user's is yet to make the optimizer, so that nothing is known of that."""
        modules = self._defining_modules("create_optimizer", "create_optimizer_and_scheduler")
        return self._trainer.optimizer is None and not all(map(is_known, modules))

    @property
    def makes_own_scheduler(self) -> bool:
        return self._overrides("create_scheduler", "create_optimizer_and_scheduler")

    # Evaluating and saving

    @property
    def predicts_its_own_way(self) -> bool:
        return self._overrides("prediction_step")

    @property
    def adds_no_metrics(self) -> bool:
        """Whether an evaluation is known to give only the loss and the speed, and under SFTTrainer TRL's figures."""
        trainer = self._trainer
        methods = ("evaluate", "evaluation_loop", "log", "_evaluate", "_maybe_log_save_evaluate")
        is_patched = "evaluate" in vars(trainer)
        if trainer.compute_metrics or is_patched or not self._defining_modules(*methods) <= _PLAIN_TRAINERS:
            return False
        # A callback may write into the metrics that it is shown.
        for callback in callbacks_of(trainer):
            for kind in type(callback).__mro__:
                if {"on_evaluate", "on_log"} & vars(kind).keys() and not kind.__module__.startswith("transformers."):
                    return False
        return True

    @property
    def saves_its_own_way(self) -> bool:
        return self._overrides("save_model", STEPS["write_model"])

    @property
    def saves_every_weight(self) -> bool:
        """Whether a save should be complete. A subclass or a wrapper module may leave things out on purpose."""
        model = self._trainer.model
        is_transformers_model = "" in pretrained_models(model)
        return not self.saves_its_own_way and (is_transformers_model or has_adapters(model))

    def _overrides(self, *methods: str) -> bool:
        """Whether the Trainer's class has its own version of any of these."""
        return any(getattr(type(self._trainer), name) is not getattr(Trainer, name) for name in methods)

    def _defining_modules(self, *methods: str) -> set[str]:
        """The modules of those of the Trainer's classes that define any of these methods."""
        return {kind.__module__ for kind in type(self._trainer).__mro__ if vars(kind).keys() & set(methods)}


def _has_known_loss(owner: object) -> bool:
    """Whether a Trainer or a model has no method or function of the user's that may compute a loss."""
    if any(vars(owner).get(name) for name in _LOSS_ATTRIBUTES):
        return False
    for kind in type(owner).__mro__:
        is_users = kind is not nn.Module and not kind.__module__.startswith(_KNOWN_LOSSES)
        methods = (name for name in vars(kind) if callable(getattr(kind, name, None)))
        if is_users and any(map(_LOSS_METHOD.search, methods)):
            return False
    return True
