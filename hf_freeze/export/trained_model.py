"""The model that a save stands for: its class and config, its weights, and its base."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checkpoints.loader_files import CONFIG
from ..checkpoints.record import Run
from ..findings import Finding, FreezeError
from . import bases
from .adapter_model import AdapterModel
from .adapter_settings import lora_config, read_adapter_config
from .base_choice import BaseChoice
from .blueprint import Blueprint, path_to_config_of
from .choosing import Chosen
from .model_files import ModelFiles
from .request import Request
from .trained_base import TrainedBase, blueprint_of_part
from .trained_weights import CheckpointWeights, TrainedWeights

_TASKS_WITH_A_NEW_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


@dataclass
class TrainedModel:
    """What is exported."""

    weights: TrainedWeights
    blueprint: Blueprint
    base: TrainedBase | None
    adapter_settings: dict[str, Any] = field(default_factory=dict)


def open_checkpoint(folder: Path, chosen: Chosen, base: BaseChoice, request: Request) -> TrainedModel:
    """Open the whole model in `folder`, which is the chosen save or its engine's shards, joined."""
    run, is_in_shards = chosen.save.run, chosen.place is None
    # An engine may write no config, and then any that lies there is an earlier save's.
    has_config = (chosen.folder / CONFIG).exists() and not (is_in_shards and run and run.config)
    # Changes are found by comparing with the base, and shards may lack a config or the frozen weights.
    base.open_for_model(is_needed=request.changes_only or not (has_config or (run and run.config)))
    is_needed = request.changes_only or (is_in_shards and base.files is not None and not run)
    if has_config:
        blueprint = Blueprint.of_folder(chosen.folder, request.trust_remote_code)
    elif run and run.config:
        blueprint = Blueprint(run.config, chosen.folder, request.trust_remote_code)
    else:
        assert base.files is not None
        blueprint = base.files.blueprint
    if base.files and "auto_map" in base.files.blueprint.settings:  # a save may have only some of its base's code
        blueprint = replace(blueprint, home=base.files.folder)
    if run and run.model_class:
        blueprint = blueprint.as_trained_in(run)
    tuned = ModelFiles(folder, blueprint)
    blueprint = blueprint.with_settings(architectures=[type(tuned.skeleton).__name__])
    frozen = set(chosen.record.frozen) if chosen.record else set()
    trained_base = _base_of_checkpoint(tuned, blueprint, frozen, base, is_needed)
    weights = CheckpointWeights(tuned, trained_base.files if trained_base and not tuned.is_packed else None, frozen)
    if is_in_shards:
        weights.refuse_if_incomplete(knows_frozen=chosen.record is not None)
    return TrainedModel(weights, blueprint, trained_base)


def _base_of_checkpoint(
    tuned: ModelFiles, blueprint: Blueprint, frozen: set[str], base: BaseChoice, is_needed: bool
) -> TrainedBase | None:
    """Return the base as the checkpoint's class reads it. None if it is not there, or is not the one that trained."""
    whole = base.files
    was_saved_over = whole is not None and whole.folder.samefile(tuned.folder) and not is_needed
    if whole is None or was_saved_over or (whole.is_packed and not tuned.is_packed):
        base.do_without("The base model is not known, or not on this disk.")
        return None
    try:
        trained_base = TrainedBase.of(whole, blueprint)
        differing = [] if tuned.is_packed else bases.frozen_weights_that_differ(tuned, trained_base.files, frozen)
        if differing:
            raise FreezeError(bases.not_the_base(str(base.name), differing))
    except FreezeError as problem:
        if is_needed or base.was_named:
            raise FreezeError(f"{problem} {bases.GIVE_BASE}") from problem
        base.do_without(str(problem))
        return None
    return trained_base


def open_adapter(
    folder: Path, chosen: Chosen, base: BaseChoice, request: Request, findings: list[Finding]
) -> TrainedModel:
    """Open the adapter in `folder`, which is the chosen save or its engine's shards, joined, and put it on its base."""
    run = chosen.save.run if chosen.save.run and chosen.save.run.config else None
    if chosen.place is None and run and run.adapters:
        (settings,) = run.adapters.values()
    else:
        settings = read_adapter_config(chosen.folder)
    config, whole = lora_config(settings), base.open_for_adapter(settings)
    in_4_bits = _weights_to_quantize(whole, run, bool(base.recorded.get("is_quantized")), request, findings)

    def on_base(blueprint: Blueprint) -> TrainedModel:
        trained_base = TrainedBase.of(whole, blueprint)
        adapter = AdapterModel(folder, config, trained_base.files, blueprint, in_4_bits)
        return TrainedModel(adapter, blueprint, trained_base, settings)

    if run:
        plain = {key: value for key, value in run.config.items() if key != "quantization_config"}
        model = on_base(replace(whole.blueprint, settings=plain).as_trained_in(run))
    else:
        model = _on_the_class_that_fits(on_base, whole, settings)
    assert model.base is not None and isinstance(model.weights, AdapterModel)
    base.check_samples(model.base.files)
    model.weights.refuse_lost_weights(is_config_the_runs=run is not None)
    return model


def _on_the_class_that_fits(
    on_base: Callable[[Blueprint], TrainedModel], whole: ModelFiles, settings: dict[str, Any]
) -> TrainedModel:
    """With no record of the class, try the base's own, then its language model, then its body."""
    try:
        return on_base(whole.blueprint.with_settings(architectures=[type(whole.skeleton).__name__]))
    except FreezeError as misfit:
        for auto_class in ("AutoModelForCausalLM", "AutoModel"):
            with suppress(FreezeError):
                part = whole.blueprint.build(auto_class=auto_class)
                path = path_to_config_of(type(part.config), whole.config) or ()
                return on_base(blueprint_of_part(whole, path, type(part).__name__))
        if settings.get("task_type") in _TASKS_WITH_A_NEW_HEAD:
            raise FreezeError(
                f"{misfit} If that is the model, it lacks this {settings['task_type']} head: load it as you did for "
                "training, save it with save_pretrained, and give that folder."
            ) from misfit
        raise


def _weights_to_quantize(
    base: ModelFiles, run: Run | None, was_quantized: bool, request: Request, findings: list[Finding]
) -> dict[str, str]:
    """Return the base's weights that have to go through 4 bits to be what a QLoRA run trained on, with their forms."""
    in_4_bits = run.in_4_bits if run else {}
    if request.changes_only:
        return {}
    if base.is_in_4_bits and request.merge_into == "original":
        raise FreezeError(f"{base.folder} is in 4 bits. Give the unquantized model with --base.")
    if base.is_in_4_bits or (in_4_bits and request.merge_into != "original"):
        message = "The adapter is merged into the 4-bit weights that it trained on, dequantized."
        findings.append(Finding("quantized-base", "note", message))
        return {} if base.is_in_4_bits else in_4_bits
    if request.merge_into == "dequantized" and not base.is_unpacked:
        raise FreezeError(
            "Nothing records 4-bit weights that this adapter trained on. Load its base in 4 bits as you did for "
            "training, save it with save_pretrained, and give that folder with --base."
        )
    if was_quantized and not base.is_unpacked:
        message = (
            "The adapter was trained on a quantized base, and is merged into the unquantized one. That is not quite "
            "the model that trained: evaluate it again."
        )
        findings.append(Finding("quantized-base", "note", message))
    return {}
