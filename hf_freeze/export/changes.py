"""What trained in a whole checkpoint, as a peft adapter: its `modules_to_save` hold the changed modules exactly."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..findings import FreezeError
from ..models.adapters import base_model_name, with_adapters
from ..models.meta import on_meta, without_upstream_logs
from ..models.tree import ancestor_paths, is_within, modules_by_path
from ..text import some
from ..versions import require_extra
from .comparing import is_unchanged, paired
from .model_files import ModelFiles
from .movement import Movement
from .tensor_files import FLOATS, Piece

if TYPE_CHECKING:
    from peft import LoraConfig

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # peft cannot wrap these
# Settings that trainers change, and that do not bear on the logits. A new size of vocabulary is carried.
_HARMLESS_SETTING = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|dtype|_coef|_version).*|output_.*|use_cache|vocab_size|architectures"
    r"|tie_word_embeddings|return_dict|id2label|label2id|problem_type"
)
_WITHOUT_CHANGES_ONLY = "Export it without --changes_only."


class Changes(NamedTuple):
    """An adapter to write."""

    pieces: list[Piece]
    config: "LoraConfig"
    vocabulary_size: int | None  # that the base has to be resized to
    unchanged: list[str]  # the names of the base's weights that it leaves alone


def changes_of(tuned: ModelFiles, base: ModelFiles, dtype: str | None, movement: Movement) -> Changes:
    """Compare every weight with the base's, and return the adapter that carries those that differ."""
    require_extra("peft", "--changes_only")
    from peft import LoraConfig, get_peft_model_state_dict

    if tuned.is_packed or type(tuned.skeleton) is not type(base.skeleton):
        raise FreezeError(f"The checkpoint is quantized, or not of its base's class. {_WITHOUT_CHANGES_ONLY}")
    new = [name for name in tuned.group_of if name not in base.group_of]
    if new:
        raise FreezeError(f"The base has no {some(new)}. {_WITHOUT_CHANGES_ONLY}")
    settings = _changed_settings(tuned.skeleton.config.to_dict(), base.skeleton.config.to_dict())
    if settings:
        raise FreezeError(
            f"The checkpoint's config has another {some(settings)} than the base's, which an adapter cannot carry. "
            f"{_WITHOUT_CHANGES_ONLY}"
        )
    changed = _changed_weights(tuned, base, movement)

    skeleton = base.new_skeleton()
    modules = _modules_to_save(skeleton, changed)
    config = LoraConfig(r=1, lora_alpha=1, modules_to_save=modules, **_idle_target(skeleton, modules))
    rows = tuned.skeleton.get_input_embeddings().weight.shape[0]
    is_resized = rows != skeleton.get_input_embeddings().weight.shape[0]
    with on_meta(), without_upstream_logs():
        if is_resized:
            skeleton.resize_token_embeddings(rows, mean_resizing=False)
        model = with_adapters(skeleton, {"default": config}, wrapped=True)
        outlines = get_peft_model_state_dict(model, save_embedding_layers=False)

    pieces = [_piece(key, tuple(outline.shape), tuned, base, dtype) for key, outline in outlines.items()]
    config.inference_mode = True
    return Changes(pieces, config, rows if is_resized else None, [name for name in base.names if name not in changed])


def _changed_settings(tuned: dict[str, Any], base: dict[str, Any]) -> list[str]:
    """Name the settings that both configs have, and in which they differ so that the logits may."""
    changed = []
    for name in sorted(tuned.keys() & base.keys()):
        if _HARMLESS_SETTING.fullmatch(name):
            continue
        if name.endswith("_config") and isinstance(tuned[name], dict) and isinstance(base[name], dict):
            changed += _changed_settings(tuned[name], base[name])
        elif tuned[name] != base[name]:
            changed.append(name)
    return changed


def _changed_weights(tuned: ModelFiles, base: ModelFiles, movement: Movement) -> list[str]:
    changed = [name for name in tuned.group_of if not is_unchanged(tuned, base, name)]
    if not changed:
        raise FreezeError(f"Every weight equals that of {base.folder}, so there are no changes to export.")
    for name in changed:
        for after, before in paired(tuned, base, name):
            movement.add(name, after, before)
    return changed


def _modules_to_save(skeleton: nn.Module, changed: list[str]) -> list[str]:
    """Return the paths of the smallest modules that hold the changed weights, and of none that is inside another."""
    modules = dict(skeleton.named_modules(remove_duplicate=False))
    owners = set()
    for name in changed:
        owner = name.rpartition(".")[0]
        while isinstance(modules[owner], _CONTAINERS):
            owner = owner.rpartition(".")[0]
        if not owner:
            raise FreezeError(f"{name} is in no module that peft could carry. {_WITHOUT_CHANGES_ONLY}")
        owners.add(owner)
    return [path for path in modules if path in owners and owners.isdisjoint(set(ancestor_paths(path)) - {path})]


def _idle_target(skeleton: nn.Module, saved: list[str]) -> dict[str, object]:
    """Return the settings for LoRA on one unchanged layer. It will be all zeros, but peft demands one."""
    head = skeleton.get_output_embeddings()
    for path, module in modules_by_path(skeleton).items():
        is_plain = type(module) in (nn.Linear, Conv1D) and module is not head
        if is_plain and not any(is_within(path, home) for home in saved):
            return {"target_modules": [path], "fan_in_fan_out": isinstance(module, Conv1D)}
    raise FreezeError(f"Every layer has changed, so an adapter would be the whole model. {_WITHOUT_CHANGES_ONLY}")


def _piece(key: str, shape: tuple[int, ...], tuned: ModelFiles, base: ModelFiles, dtype: str | None) -> Piece:
    """Return one of the adapter's tensors. It keeps the checkpoint's dtype, so that nothing is rounded."""
    name = base_model_name(key)
    if ".lora_" in key:
        start = torch.ones if ".lora_A." in key else torch.zeros
        return Piece(key, "F32", shape, lambda: start(shape))
    files = tuned if name in tuned.group_of else base
    own_dtype = files.dtype_of(name)
    source = files.stored_as_it_is(name) or (lambda: files.read(name))
    return Piece(key, dtype if dtype and own_dtype in FLOATS else own_dtype, shape, source)
