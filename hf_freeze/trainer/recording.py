"""What a run writes down about itself in each save, so that nothing has to be guessed later."""

import json
import os
import time
import uuid
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..checkpoints.files.loader_files import settings_files
from ..checkpoints.records.base_revision import cached_revision
from ..checkpoints.records.base_samples import first_columns, samples_of_weights
from ..checkpoints.records.four_bit_form import FourBitForm
from ..checkpoints.records.record import Record, Run
from ..checkpoints.records.run_saves import Save, saves_in
from ..checkpoints.verifying.fresh_save import FilesBefore
from ..engines import ranks
from ..findings import Finding, tolerating_failure
from ..models.adapters import adapter_configs, adapters_in_use, has_adapters, name_after_merge, settings_as_json
from ..models.tree import frozen_names, is_quantized, parameters_by_name, pretrained_models, unwrapped
from ..storage.four_bit import is_4bit
from ..text import some
from .managed import ManagedTrainer, Origin

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@ranks.tolerating_together("Noting which run this is")
def begin_run(trainer: ManagedTrainer, resumed: Path | None, record: Record | None) -> None:
    """Give this train() call its place among the runs of its folder, and say if there are others. All ranks call it.

    `resumed` is the checkpoint that it resumes from, and `record` is that checkpoint's.
    """
    origin, findings = ranks.from_first_rank(partial(_begin, trainer, resumed, record))
    trainer.history.origin = origin
    trainer.tell_lint(findings)


def _begin(trainer: ManagedTrainer, resumed: Path | None, record: Record | None) -> tuple[Origin, list[Finding]]:
    output_dir, before = Path(trainer.args.output_dir), trainer.history.origin
    saves = saves_in(output_dir) if output_dir.is_dir() else []
    continued = record.run if record else None
    if before and resumed is None:  # a second train() call
        continued = before.run
    # It is after every run in the folder, whatever the clocks of their machines said.
    began = max([time.time(), *(save.run.began + 0.001 for save in saves if save.run)])
    run = Run(
        id=continued.id if continued else uuid.uuid4().hex,
        began=began,
        earlier=[save.mark for save in saves if save.run is None],
        adapters={name: {} for name in adapters_in_use(trainer.model)},
        in_4_bits=_forms_in_4_bits(trainer.model) if has_adapters(trainer.model) else {},
    )
    base = before.base if before else _base_of(trainer.model, resumed, record)
    resumes_here = resumed is not None and resumed.resolve().parent == output_dir.resolve()
    others = [save for save in saves if _is_another_runs(save, continued, resumes_here)]
    if continued:
        run.found_files = continued.found_files
    elif others:
        folders = [output_dir, *(save.folder for save in others)]
        run.found_files = sorted({digest for folder in folders for digest in settings_files(folder).values()})
    inner = _saved_model(trainer.model)
    if inner is not None and has_adapters(trainer.model):
        base = base | {"samples": first_columns(inner)}
    return Origin(run, base), [] if before else _tell_of(others, output_dir, resumes_here)


def _is_another_runs(save: Save, continued: Run | None, resumes_here: bool) -> bool:
    """Whether a save is of a run that the user may not have in mind. Whoever resumes knows of those that came first."""
    if save.run is None or continued is None:
        return not resumes_here
    return save.run.id != continued.id and (save.run.began > continued.began or not resumes_here)


def _tell_of(others: list[Save], output_dir: Path, resumes_here: bool) -> list[Finding]:
    """Running a script again is ordinary, and gets a note. Going on from the earlier of two runs is seldom meant."""
    if not others:
        return []
    names = some("a model" if save.folder == output_dir else save.folder.name for save in others)
    if resumes_here:
        message = f"This resumes an earlier run, and {output_dir} holds the saves of a later one: {names}."
        return [Finding("other-run", "warning", message, "If you meant that one, name its checkpoint.")]
    message = f"{output_dir} holds the saves of another run ({names}), which this one may overwrite or delete"
    return [Finding("other-run", "note", message)]


def _base_of(model: nn.Module, resumed: Path | None, record: Record | None) -> dict[str, Any]:
    """Where the model was loaded from: its `name`, and a `folder` or a `revision`. Call it before the first step."""
    inner = _inner_model(model)
    if inner is None:
        return {}
    name = str(inner.name_or_path)
    is_local = bool(name) and os.path.isdir(name)
    if resumed and record and record.base.get("name"):
        is_the_checkpoint = is_local and resumed.samefile(name)
        if is_the_checkpoint or (record.base["name"] == name and record.base.get("revision")):
            folder = record.base.get("folder")
            folder = folder and os.path.abspath(resumed.resolve() / folder)
            return {"name": record.base["name"], "revision": record.base.get("revision"), "folder": folder}
    if is_local:
        return {"name": name, "revision": None, "folder": os.path.realpath(name)}
    revision = getattr(inner.config, "_commit_hash", None)
    return {"name": name, "revision": revision or cached_revision(name, lambda: samples_of_weights(model).values())}


def record_of(trainer: ManagedTrainer, folder: Path, before: FilesBefore) -> Record:
    """Make the Record for a save into this folder: what is frozen and why, the base, and the run."""
    record, history = Record(frozen=frozen_names(trainer.model)), trainer.history
    with tolerating_failure("Describing the run"):
        if history.origin is None:  # it saves before any train() call
            history.origin, _ = _begin(trainer, None, None)
        written = [path.name for path in settings_files(folder) if not before.is_untouched(path)]
        best = Path(trainer.state.best_model_checkpoint or "").name
        record.run = replace(history.origin.run, step=trainer.state.global_step, written_files=written, best=best)
        record.base = _describe_base(trainer.model, history.origin.base, folder)
        record.run = _with_the_model(record.run, trainer.model)
    if history.selection is None:
        return record
    for_tokens = asdict(history.for_tokens) if history.for_tokens else {}
    spacing = history.selection.train_every
    return replace(record, frozen_layers=history.selection.n, train_every=spacing, for_tokens=for_tokens)


def _describe_base(model: nn.Module, base: dict[str, Any], folder: Path) -> dict[str, Any]:
    inner = _inner_model(model)
    if inner is None:
        return {}
    # Any other save holds its frozen weights. Of a sharded weight, the first rank has the start.
    is_sampled = has_adapters(model) and ranks.rank() == 0
    samples = samples_of_weights(model, only_frozen=True) | base.get("samples", {}) if is_sampled else {}
    described = base | {"is_quantized": is_quantized(inner), "samples": samples}
    if base.get("folder"):
        # From the save, so that the two can be moved together, and a push shows no more of the path than it must.
        on_one_drive = Path(base["folder"]).drive == folder.resolve().drive
        described["folder"] = os.path.relpath(base["folder"], folder.resolve()) if on_one_drive else base["folder"]
    return described


def _with_the_model(run: Run, model: nn.Module) -> Run:
    """Return a run's entry with the class, the configs and the adapters' settings as they are now."""
    run = replace(run)
    inner = _saved_model(model)
    if inner is None:
        return run
    classes = [kind for kind in type(inner).__mro__ if not kind.__name__.startswith("FSDP")]
    stock = next(kind for kind in classes if kind.__module__.startswith("transformers."))
    run.model_class = classes[0].__name__
    run.stock_class = "" if stock.__name__.endswith("PreTrainedModel") else stock.__name__
    run.config = json.loads(inner.config.to_json_string())
    if getattr(inner, "generation_config", None) is not None:
        run.generation_config = json.loads(inner.generation_config.to_json_string())
    configs = {name: config for name, config in adapter_configs(model).items() if name in run.adapters}
    run.adapters = {name: settings_as_json(config) for name, config in configs.items()}
    return run


def _forms_in_4_bits(model: nn.Module) -> dict[str, str]:
    weights = parameters_by_name(model).items()
    return {name_after_merge(name): str(FourBitForm.of(weight)) for name, weight in weights if is_4bit(weight)}


def _saved_model(model: nn.Module) -> "PreTrainedModel | None":
    """The transformers model that a save is of, or that its adapter is for. One in a module of the user's is not."""
    inner, outer = _inner_model(model), unwrapped(model)
    is_peft_model = hasattr(type(outer), "get_base_model")
    return inner if inner is (unwrapped(outer.get_base_model()) if is_peft_model else outer) else None


def _inner_model(model: nn.Module) -> "PreTrainedModel | None":
    return next(iter(pretrained_models(model).values()), None)
