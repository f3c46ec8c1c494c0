"""The model that a save stands for: its class and config, its weights, and its base."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checkpoints.files.folder_survey import loaded_first
from ..checkpoints.files.loader_files import CONFIG
from ..checkpoints.records.record import Run
from ..checkpoints.records.stamps import MODEL
from ..checkpoints.verifying.base_comparison import is_old_buffer
from ..findings import Finding, FreezeError
from ..models.adapters import ADAPTER_FILES
from ..text import some
from .choice import bases
from .choice.base_choice import BaseChoice
from .choice.choosing import Chosen
from .config.blueprint import Blueprint, path_to_config_of
from .export_request import GIVE_BASE, Request
from .trained_base import TrainedBase, blueprint_of_part
from .weights.adapter_model import AdapterModel
from .weights.adapter_settings import lora_config, read_adapter_config
from .weights.model_files import ModelFiles
from .weights.trained_weights import CheckpointWeights, TrainedWeights

_TASKS_WITH_A_NEW_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


@dataclass
class TrainedModel:
    """What is exported."""

    weights: TrainedWeights
    blueprint: Blueprint
    base: TrainedBase | None
    adapter_settings: dict[str, Any] = field(default_factory=dict)
    scripts_class: str | None = None  # the class that trained, if only the user's script has its code

    @property
    def whole_config(self) -> Any:
        """The config that goes with its tokenizer and its own code: the base's, if there is one."""
        return self.base.whole.config if self.base else self.weights.config


def holds_adapter(chosen: Chosen, folder: Path) -> bool:
    """Whether `folder`, which is the chosen save or its engine's shards, joined, has an adapter and no whole model."""
    if chosen.place is not None:
        return chosen.place != MODEL
    first_file = loaded_first(folder)
    return first_file is not None and first_file.name in ADAPTER_FILES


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
    named = (run and run.model_class) or blueprint.class_name.removeprefix("FSDP")
    scripts_class = named if named and not blueprint.knows_class(named) else None
    tuned = ModelFiles(folder, blueprint.as_trained_in(run) if run and run.model_class else blueprint)
    frozen = set(chosen.record.frozen) if chosen.record else set()
    if scripts_class and tuned.other_keys and not request.changes_only:
        base.do_without(f"Only {scripts_class} knows what its weights are.")
        return TrainedModel(CheckpointWeights(tuned, None, frozen), blueprint, None, scripts_class=scripts_class)
    is_from_memory = run is not None and named == type(tuned.skeleton).__name__ and not is_in_shards
    if not tuned.is_packed and tuned.other_keys and (is_from_memory or scripts_class or not has_config):
        _refuse_weights_that_would_not_load(tuned)
    blueprint = blueprint.with_settings(architectures=[type(tuned.skeleton).__name__])
    trained_base = _base_of_checkpoint(tuned, blueprint, frozen, base, is_needed)
    if trained_base is None and named and not scripts_class:  # untrusted code of its own was read as a stock class
        blueprint = blueprint.with_settings(architectures=[named])
    weights = CheckpointWeights(tuned, trained_base.files if trained_base and not tuned.is_packed else None, frozen)
    if is_in_shards or not has_config:  # any other was verified against its config
        weights.refuse_if_incomplete(knows_frozen=chosen.record is not None)
    return TrainedModel(weights, blueprint, trained_base, scripts_class=scripts_class)


def _refuse_weights_that_would_not_load(tuned: ModelFiles) -> None:
    """Raise if the model that trained was changed by hand, or wrapped, so that its class has no place for some keys."""
    keys = [key for key in tuned.other_keys if not is_old_buffer(key)]
    if keys and "auto_map" not in tuned.blueprint.settings:
        raise FreezeError(
            f"A {type(tuned.skeleton).__name__} has no place for {some(keys)}, so it would not load as the model that "
            "trained. Load the checkpoint with the code that built that model."
        )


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
            raise FreezeError(f"{problem} {GIVE_BASE}") from problem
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
        scripts_class = run.model_class if run and not blueprint.knows_class(run.model_class) else None
        return TrainedModel(adapter, blueprint, trained_base, settings, scripts_class)

    if run:
        plain = {key: value for key, value in run.config.items() if key != "quantization_config"}
        model = on_base(replace(whole.blueprint, settings=plain).as_trained_in(run))
    else:
        model = _on_the_class_that_fits(on_base, whole, settings)
    assert model.base is not None and isinstance(model.weights, AdapterModel)
    base.check_samples(model.base.files)
    model.weights.refuse_lost_weights(is_config_the_runs=run is not None)
    edited = bases.rows_that_differ(model.base.files, base.recorded.get("samples") or {}, model.weights.taken_from_base)
    if edited:
        raise FreezeError(
            f"The run had other rows in {some(edited)} than {base.name} has, and the adapter does not hold them. "
            "Change them again as your script did, save that model with save_pretrained, and give it with --base."
        )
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
