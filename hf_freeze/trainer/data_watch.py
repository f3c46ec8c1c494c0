"""Showing a run's first batches to the data rules, where the task is known to be causal language modelling."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.models.auto import modeling_auto

from ..engines import ranks
from ..findings import Finding, tell, tolerating_failure
from ..freezing.new_tokens import unlearnable_tokens
from ..lint.check import tell_findings
from ..lint.data_rules import SeenData, judge_data
from ..lint.packing import FULL_MASK, leak_between_samples
from ..lint.samples import Sample, quoted, samples_in
from ..models.adapters import has_adapters
from ..models.autograd_graph import graph_behind
from ..models.tree import pretrained_models, tensors_in
from .internals import Step
from .loss_scale import LossScaleWatch
from .managed import ManagedTrainer

_ROWS_WANTED, _LEAST_BATCHES = 16, 2
_MOST_SAMPLES = 256
_STOP_TOKEN_MISSING = "stop-token-missing"
_CHECK = "The check of the data"


class DataWatch:
    """Collects the samples of a fixed number of micro-batches, judges them once, and then does nothing."""

    def __init__(self, trainer: ManagedTrainer) -> None:
        """All ranks call it, before any wrapper of ours is on the loss."""
        self.trainer = trainer
        self._batches_left = max(_LEAST_BATCHES, math.ceil(_ROWS_WANTED / trainer.args.per_device_train_batch_size))
        self._samples: list[Sample] = []
        self._batch_keys: set[str] = set()
        self._fills_cache = False
        self._tokenizer = trainer.text_tokenizer
        self._loss_scale = LossScaleWatch(trainer)
        self._model: Any = None  # the language model, on the first rank alone, if the task is understood
        with tolerating_failure(_CHECK):
            self._model = _causal_language_model(trainer) if ranks.rank() == 0 else None

    def compute_loss(self, original: Step, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss, and keep the batch's samples if the loss is the model's own."""
        compute = partial(self._loss_scale.compute_loss, original, model, inputs, *args, **kwargs)
        if not (self._batches_left and self._model is not None and self._model.training):
            return compute()
        is_plain = self.trainer.behaviour.has_plain_loss
        if is_plain:
            self._keep(inputs)  # before label smoothing takes the labels out
        if self.trainer.is_compiled:
            return compute()  # a hook would make the model compile again

        calls: list[tuple[dict[str, Any], Any]] = []  # the model's keywords and its output
        with self.trainer.model.register_forward_hook(lambda *call: calls.append(call[2:]), with_kwargs=True):
            loss = compute()
        self._fills_cache = any(getattr(output, "past_key_values", None) is not None for _, output in calls)
        # A subclass may change the batch, and may or may not use the loss that the model returns for it.
        if not is_plain and len(calls) == 1 and _is_made_from(loss, getattr(calls[0][1], "loss", None)):
            self._keep(calls[0][0])
        return loss

    def _keep(self, batch: object) -> None:
        if isinstance(batch, Mapping) and len(self._samples) < _MOST_SAMPLES:
            with tolerating_failure(_CHECK):
                self._samples += samples_in(batch, getattr(self._tokenizer, "pad_token_id", None))
                self._batch_keys = {key for key, value in batch.items() if value is not None}
                if getattr(batch.get("attention_mask"), "ndim", 2) != 2:
                    self._batch_keys.add(FULL_MASK)

    def after_batch(self) -> None:
        """Count a micro-batch, and judge the samples after the last that is wanted. All ranks call it."""
        if self._batches_left == 1:
            self.conclude()
        elif self._batches_left:
            self._batches_left -= 1

    def conclude(self) -> None:
        """Judge what has been seen, unless that has been done. All ranks call it."""
        if not self._batches_left or self.trainer.linting is None:
            return
        self._batches_left = 0
        with ranks.tolerating_together(_CHECK):
            data = self._seen_data()
            findings = self._loss_scale.findings + (judge_data(data) if data else [])
            is_missing = any(finding.code == _STOP_TOKEN_MISSING for finding in findings)
            findings, stop_token = ranks.gather((findings, data.ending_token if data and is_missing else None))[0]
            if stop_token is not None and self._may_add_stop_token:
                self._stop_generation_at(stop_token)
                findings = [finding for finding in findings if finding.code != _STOP_TOKEN_MISSING]
            if self.trainer.history.first_step:  # whoever resumes has trained on this data already
                findings = [replace(finding, severity="warning") for finding in findings]
            tell_findings(findings, self.trainer.linting)

    def _seen_data(self) -> SeenData | None:
        """Hand over the samples, with what is needed to judge them. None if there are none."""
        samples, self._samples = self._samples[:_MOST_SAMPLES], []
        if not samples:
            return None
        trainer, model, tokenizer = self.trainer, self._model, self._tokenizer
        stop_strings = getattr(getattr(model, "generation_config", None), "stop_strings", None) or ()
        return SeenData(
            samples=samples,
            tokenizer=tokenizer,
            stop_ids=_stop_ids(model, tokenizer),
            stop_strings=[stop_strings] if isinstance(stop_strings, str) else stop_strings,
            has_chat_template=any(getattr(owner, "chat_template", None) for owner in (trainer.tokenizer, tokenizer)),
            # A run that freezes looks for such tokens by itself.
            unlearnable_among=lambda used: unlearnable_tokens(model, tokenizer, used) if trainer.only_checks else [],
            find_leak=partial(leak_between_samples, model, self._batch_keys, self._fills_cache),
        )

    @property
    def _may_add_stop_token(self) -> bool:
        """An adapter is saved without a generation config, so there it would not help."""
        trainer = self.trainer
        return not (trainer.only_checks or has_adapters(trainer.model) or trainer.ignores(_STOP_TOKEN_MISSING))

    def _stop_generation_at(self, token: int) -> None:
        (model,) = pretrained_models(self.trainer.model).values()
        model.generation_config.eos_token_id = [*_stop_ids(model, self._tokenizer), token]
        message = f"the samples end in {quoted(token, self._tokenizer)}, so generation now stops there too"
        tell(Finding(_STOP_TOKEN_MISSING, "note", message))


def _causal_language_model(trainer: ManagedTrainer) -> nn.Module | None:
    """The Trainer's transformers model, if that scores each label as the next token and may be what gives the loss."""
    models = list(pretrained_models(trainer.model).values())
    if len(models) != 1 or not trainer.behaviour.may_use_models_loss or models[0].config.is_encoder_decoder:
        return None
    if trainer.is_compiled and not trainer.behaviour.has_plain_loss:
        return None  # the hook that shows whose loss it is would make the model compile again
    classes = {kind.__name__ for kind in type(models[0]).__mro__}
    generating = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    if not any(classes.intersection(names.values()) for names in generating):
        return None
    # Some decoders, such as BART's, expect labels that are shifted already.
    code = inspect.unwrap(type(models[0]).forward).__code__
    return models[0] if "loss_function" in code.co_names or "shift_labels" in code.co_varnames else None


def _is_made_from(loss: object, models_loss: torch.Tensor | None) -> bool:
    return models_loss is not None and models_loss.grad_fn in graph_behind(
        [part.grad_fn for part in tensors_in(loss)][:1]
    )


def _stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """The tokens at which the saved model's generation will stop."""
    of_model = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ids = [*(of_model if isinstance(of_model, list | tuple) else [of_model]), getattr(tokenizer, "eos_token_id", None)]
    return [token for token in dict.fromkeys(ids) if token is not None]
