"""Noticing tokens that were added for this run and would stay as they were initialised."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..engines.tensors import full_shape, is_dtensor, is_zero3
from ..findings import Finding
from ..models.tree import modules_by_path, token_embedding, trains
from ..text import some
from .selection import Selection


def frozen_new_tokens(model: nn.Module, selection: Selection, tokenizer: Any = None) -> list[Finding]:
    modules = modules_by_path(model)
    owner = modules[selection.stack.model_path]
    embedding = token_embedding(owner)
    if not selection.freezes_input or embedding is None or trains(embedding) or not hasattr(embedding, "weight"):
        return []
    added = _added_to_tokenizer(getattr(tokenizer, "tokenizer", tokenizer))
    if not added and not _was_resized(owner, embedding.weight):
        return []
    path = next(path for path, module in modules.items() if module is embedding)
    tokens = f"The new tokens {some(map(repr, added))}" if added else "The new tokens of the resized embedding"
    message = f"{tokens} are frozen with {path}, so they can never learn."
    fix = f"Pass keep=[{path!r}] (--freeze_keep {path}); backward then crosses the frozen layers."
    return [Finding("new-tokens-frozen", "warning", message, f"{fix} With PEFT, use trainable_token_indices.")]


def _saved_json(name_or_path: Any, file_name: str) -> dict[str, Any] | None:
    """A file of the model or tokenizer as it was loaded, if it is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    if not name_or_path:
        return None
    try:
        local = Path(name_or_path, file_name)
        found = local if local.is_file() else try_to_load_from_cache(str(name_or_path), file_name)
        return json.loads(Path(found).read_bytes()) if isinstance(found, (str, Path)) else None
    except (OSError, ValueError):
        return None


def _added_to_tokenizer(tokenizer: Any) -> list[str]:
    saved = _saved_json(getattr(tokenizer, "name_or_path", None), "tokenizer.json")
    if saved is None or not hasattr(tokenizer, "get_added_vocab"):
        return []
    settings = _saved_json(tokenizer.name_or_path, "tokenizer_config.json") or {}
    ids = [token["id"] for token in saved.get("added_tokens", ())]
    ids += map(int, settings.get("added_tokens_decoder", ()))
    last_known = max([len(saved.get("model", {}).get("vocab", ())) - 1, *ids])
    # A padding token is masked out, and has nothing to learn.
    added = tokenizer.get_added_vocab().items()
    return [token for token, index in added if index > last_known and token != tokenizer.pad_token]


def _was_resized(owner: nn.Module, weight: torch.Tensor) -> bool:
    saved = _saved_json(getattr(owner, "name_or_path", None), "config.json")
    if saved is not None:
        original = (saved.get("text_config") or saved).get("vocab_size")
        config = owner.config.get_text_config()
        return isinstance(original, int) and getattr(config, "vocab_size", 0) > original
    if weight.is_meta or is_zero3(weight) or is_dtensor(weight) or len(full_shape(weight)) != 2:
        return False
    # With nothing to compare against: resize_token_embeddings() starts a new row at the mean of the old ones.
    last, mean = weight[-1].detach(), weight.detach().mean(0)
    return bool(last.any() and (last - mean).norm() < 0.01 * mean.norm())
