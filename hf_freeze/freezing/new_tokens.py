"""Warn of tokens that were added for this run, and would keep their initial values in a frozen embedding."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..engines.tensors import full_shape, is_dtensor, is_zero3
from ..findings import Finding
from ..models.tree import modules_by_path, token_embedding, trains
from ..text import some
from .selection import Selection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

# A row counts as equal to the mean row if it is within this share of the mean's norm.
_MEAN_ROW_TOLERANCE = 0.01


def frozen_new_tokens(
    model: nn.Module, selection: Selection, tokenizer: "PreTrainedTokenizerBase | ProcessorMixin | None" = None
) -> list[Finding]:
    """Warn if the token embedding is frozen, though the tokenizer or the embedding has grown since it was loaded."""
    modules = modules_by_path(model)
    owner = modules[selection.stack.model_path]
    embedding = token_embedding(owner)
    if not selection.freezes_input or embedding is None or trains(embedding) or not hasattr(embedding, "weight"):
        return []
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds its tokenizer
    added = _tokens_added_since_loading(tokenizer)
    if added:
        subject = f"The new tokens {some(map(repr, added))}"
    elif _was_resized(owner, embedding.weight):
        subject = "The new tokens of the resized embedding"
    else:
        return []
    path = next(path for path, module in modules.items() if module is embedding)
    message = f"{subject} are frozen with {path}, so they can never learn."
    fix = (
        f"Pass keep=[{path!r}] (--freeze_keep {path}); backward then crosses the frozen layers. "
        "With PEFT, use trainable_token_indices."
    )
    return [Finding("new-tokens-frozen", "warning", message, fix)]


def _read_saved_json(name_or_path: str | Path | None, file_name: str) -> dict[str, Any] | None:
    """Read a JSON file of a model or tokenizer from its folder or the Hub's local cache. None if that fails."""
    from huggingface_hub import try_to_load_from_cache

    if not name_or_path:
        return None
    try:
        path = Path(name_or_path, file_name)
        if not path.is_file():
            cached = try_to_load_from_cache(str(name_or_path), file_name)
            if not isinstance(cached, (str, Path)):
                return None
            path = Path(cached)
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _tokens_added_since_loading(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """Return the tokens whose ids come after every id in the tokenizer's saved files."""
    saved = _read_saved_json(getattr(tokenizer, "name_or_path", None), "tokenizer.json")
    if saved is None or not hasattr(tokenizer, "get_added_vocab"):
        return []
    saved_settings = _read_saved_json(tokenizer.name_or_path, "tokenizer_config.json") or {}
    saved_vocabulary = saved.get("model", {}).get("vocab", ())
    saved_ids = [len(saved_vocabulary) - 1]
    saved_ids += [token["id"] for token in saved.get("added_tokens", ())]
    saved_ids += map(int, saved_settings.get("added_tokens_decoder", ()))
    last_saved_id = max(saved_ids)

    added = []
    for token, token_id in tokenizer.get_added_vocab().items():
        # A padding token is masked out, and has nothing to learn.
        if token_id > last_saved_id and token != tokenizer.pad_token:
            added.append(token)
    return added


def _was_resized(owner: nn.Module, embedding_weight: torch.Tensor) -> bool:
    """Whether the model's vocabulary has grown since it was loaded."""
    saved = _read_saved_json(getattr(owner, "name_or_path", None), "config.json")
    if saved is None:
        # There is nothing to compare with, but resize_token_embeddings() starts a new row at the mean of the old ones.
        return _last_row_is_mean(embedding_weight)
    saved_text_config = saved.get("text_config") or saved
    saved_size = saved_text_config.get("vocab_size")
    current_size = getattr(owner.config.get_text_config(), "vocab_size", 0)
    return isinstance(saved_size, int) and current_size > saved_size


def _last_row_is_mean(weight: torch.Tensor) -> bool:
    """Whether a matrix's last row is about the mean of its rows, and not zeros. False if its values are not here."""
    if weight.is_meta or is_zero3(weight) or is_dtensor(weight) or len(full_shape(weight)) != 2:
        return False
    last_row = weight[-1].detach()
    mean_row = weight.detach().mean(0)
    if not last_row.any():
        return False
    return bool((last_row - mean_row).norm() < _MEAN_ROW_TOLERANCE * mean_row.norm())
