"""A model to compare, opened as an export would open it: which save, its base, its tokenizer and its stop tokens."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.files.folder_survey import saved_tensors
from ..checkpoints.files.loader_files import GENERATION_CONFIG
from ..checkpoints.files.stored_tensors import json_in
from ..checkpoints.files.tensor_reader import torch_dtype
from ..checkpoints.records.four_bit_form import FourBitForm
from ..data.files.text_format import TextFormat, load_tokenizer
from ..export.choice import bases
from ..export.choice.base_choice import BaseChoice
from ..export.choice.choosing import Chosen, choose
from ..export.config.blueprint import Blueprint
from ..export.destination import Destination
from ..export.export import export
from ..export.export_request import Request
from ..export.other_files import OtherFiles
from ..export.trained_model import TrainedModel, holds_adapter, open_adapter, open_checkpoint
from ..findings import Finding, FreezeError
from ..models.adapters import ADAPTER_CONFIG
from .base_folder import SoundBases, folder_named, remembered_base


@dataclass(frozen=True)
class Weights:
    """What has to be loaded."""

    folder: Path  # of a whole model
    blueprint: Blueprint
    dtype: torch.dtype  # the widest of its matrices
    adapter: Path | None = None
    vocabulary_size: int | None = None  # that the adapter needs
    in_4_bits: dict[str, FourBitForm] = field(default_factory=dict)  # by name, as a QLoRA run had them


@dataclass(frozen=True)
class SavedModel:
    name: str
    weights: Weights
    text: TextFormat
    generation: dict[str, Any]  # its generation config
    step: int | None = None


def open_models(
    path: Path,
    base_name: str | None,
    trust_remote_code: bool,
    scratch: Path,
    sound_bases: SoundBases,
    findings: list[Finding],
) -> tuple[SavedModel, SavedModel]:
    """Return the model that `path` stands for, and its base. `scratch` is an empty folder."""
    request = Request(path, scratch / "small files", base_name, trust_remote_code=trust_remote_code)
    chosen = choose(path, trust_remote_code, findings)
    if chosen.reason and chosen.folder != path:
        findings.append(Finding("chosen", "note", f"{path} stands for {chosen.folder}, {chosen.reason}."))
    step = chosen.save.run.step if chosen.save.run else chosen.state.get("global_step")
    if chosen.place is None:  # only an engine's shards hold it
        has_adapter = bool(chosen.save.run and chosen.save.run.adapters)
        joined = export(replace(request, out=scratch / "joined", changes_only=has_adapter))
        request = replace(request, base=base_name or joined.base)
        chosen = choose(scratch / "joined", trust_remote_code, findings)

    trained, base_folder = _open_trained(chosen, request, findings)
    base_folder = sound_bases.whole_model_in(base_folder)
    of_small_files: list[Finding] = []
    destination = Destination(request.out)
    with destination.working():
        small_files = OtherFiles(trained, chosen, request, destination, of_small_files)
        small_files.write_before_weights(is_base_published=False)
        small_files.write_after_config(adds_stop_token=False)  # it is judged as it was saved
        # Its config tells which class the tokenizer is of.
        trained.whole_config.save_pretrained(destination.files)
        destination.finish()
    findings += [finding for finding in of_small_files if finding.code == "stale-file"]
    weights = _weights_of(trained, chosen)
    if not trained.weights.model_class.can_generate() or trained.weights.config.is_encoder_decoder:
        raise FreezeError(
            f"{path} is a {trained.weights.model_class.__name__}. Only causal language models are compared."
        )
    model = _with_small_files(str(path), weights, request.out if _has_tokenizer(request.out) else base_folder)
    return replace(model, step=step), _open_base(base_folder, trust_remote_code)


def _open_trained(chosen: Chosen, request: Request, findings: list[Finding]) -> tuple[TrainedModel, Path]:
    """Return the trained model and the folder of the base to compare it with, which need not be its own."""
    own_request = replace(request, base=None)
    if holds_adapter(chosen, chosen.folder):
        trained = _open_adapter(chosen, request, findings)
    else:
        trained = open_checkpoint(chosen.folder, chosen, BaseChoice(own_request, chosen, []), own_request)
    if request.base:
        return trained, folder_named(request.base)
    return trained, trained.base.whole.folder if trained.base else remembered_base(chosen)


def _open_adapter(chosen: Chosen, request: Request, findings: list[Finding]) -> TrainedModel:
    """Put an adapter on its own base. The one that the user named stands in only if that is not on this disk."""
    own_name = json_in(chosen.folder, ADAPTER_CONFIG).get("base_model_name_or_path")
    if not request.base or bases.folder_on_disk(str(own_name or "")):
        own_request = replace(request, base=None)
        try:
            return open_adapter(chosen.folder, chosen, BaseChoice(own_request, chosen, []), own_request, [])
        except FreezeError:
            if not request.base:
                raise
    trained = open_adapter(chosen.folder, chosen, BaseChoice(request, chosen, []), request, [])
    if not (chosen.record and chosen.record.base.get("samples")):
        message = f"{chosen.folder} was put on {request.base}. Nothing but its shapes shows that it trained on that."
        findings.append(Finding("not-checked", "note", message))
    return trained


def _weights_of(trained: TrainedModel, chosen: Chosen) -> Weights:
    if not trained.adapter_settings:
        return Weights(chosen.folder, trained.blueprint, _widest_dtype(chosen.folder))
    assert trained.base is not None
    base, run = trained.base.files, chosen.save.run
    in_4_bits = {name: FourBitForm.parse(form) for name, form in run.in_4_bits.items()} if run else {}
    # The base's files are loaded at their own size, and resized afterwards.
    return Weights(
        folder=base.folder,
        blueprint=_with_vocabulary_of(base.blueprint, trained.blueprint),
        dtype=_widest_dtype(base.folder),
        adapter=chosen.folder,
        vocabulary_size=trained.weights.vocabulary_size,
        in_4_bits={} if base.is_in_4_bits else in_4_bits,
    )


def _with_vocabulary_of(base: Blueprint, trained: Blueprint) -> Blueprint:
    """Return the run's blueprint, with the base's number of tokens and its quantizer."""
    settings = dict(trained.settings)
    size = getattr(base.config().get_text_config(), "vocab_size", None)
    if isinstance(settings.get("text_config"), dict):
        settings["text_config"] = settings["text_config"] | {"vocab_size": size}
    if "vocab_size" in settings:
        settings["vocab_size"] = size
    if "quantization_config" in base.settings:
        settings["quantization_config"] = base.settings["quantization_config"]
    return replace(trained, settings=settings)


def _widest_dtype(folder: Path) -> torch.dtype:
    """fp32 if any matrix is, since masters would lose their update in 16 bits."""
    dtypes = {tensor.dtype for tensor in saved_tensors(folder).values() if len(tensor.shape) > 1}
    return torch_dtype(next((dtype for dtype in ("F32", "BF16", "F16") if dtype in dtypes), "BF16"))


def _has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*")) or any(folder.glob("vocab.*"))


def _open_base(folder: Path, trust_remote_code: bool) -> SavedModel:
    weights = Weights(folder, Blueprint.of_folder(folder, trust_remote_code), _widest_dtype(folder))
    return _with_small_files(bases.hub_id(str(folder)) or str(folder), weights, folder)


def _with_small_files(name: str, weights: Weights, home: Path) -> SavedModel:
    config = weights.blueprint.config().get_text_config()
    tokenizer = load_tokenizer(str(home), weights.blueprint.trust_remote_code)
    text = TextFormat(tokenizer, longest_sequence=getattr(config, "max_position_embeddings", None))
    generation = {"eos_token_id": getattr(config, "eos_token_id", None)} | json_in(home, GENERATION_CONFIG)
    return SavedModel(name, weights, text, generation)
