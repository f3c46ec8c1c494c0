"""Warn of tokens that were added for this run, and would keep their initial values in a frozen embedding."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..config.dialect import option
from ..engines.tensors import full_shape, is_dtensor, is_zero3
from ..findings import Finding
from ..models.hub import read_saved_json
from ..models.tree import modules_by_path, token_embedding, trains
from ..text import some
from .selection import Selection

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

# A row counts as equal to the mean row if it is within this share of the mean's norm.
_MEAN_ROW_TOLERANCE = 0.01
_UNTRAINED_ROW = 1e-12  # weight decay has left the reserved tokens of Llama 3 far below this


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
    keep = option(f"keep=[{path!r}]", freeze_keep=path)
    fix = f"Pass {keep}; backward then crosses the frozen layers. With PEFT, use trainable_token_indices."
    return [Finding("new-tokens-frozen", "warning", message, fix)]


def unlearnable_tokens(model: nn.Module, tokenizer: Any, used: Collection[int]) -> list[int]:
    """Return those of the `used` ids whose embeddings are frozen, though the base model has never learnt them.

    They were added to the tokenizer or the embedding since loading, or are reserved tokens whose rows are still zeros.
    """
    embedding = token_embedding(model)
    if embedding is None or trains(embedding):
        return []
    added = {} if tokenizer is None else tokenizer.get_added_vocab()
    candidates = set(used).intersection(added.values()) - {getattr(tokenizer, "pad_token_id", None)}
    new = {added[token] for token in _tokens_added_since_loading(tokenizer)} if candidates else set()
    saved_size = _saved_vocabulary_size(model)
    new |= {token for token in used if saved_size is not None and token >= saved_size}
    new |= {token for token in candidates if _is_row_of_zeros(embedding, token)}
    return sorted(new.intersection(used) - {getattr(tokenizer, "pad_token_id", None)})


def _is_row_of_zeros(embedding: nn.Module, token: int) -> bool:
    """False if the values are not here to read. The row for padding is zeros by design."""
    weight = getattr(embedding, "weight", None)
    if type(weight) is not nn.Parameter or weight is None or weight.is_meta or is_zero3(weight) or weight.ndim != 2:
        return False
    if token == getattr(embedding, "padding_idx", None) or token >= len(weight):
        return False
    return bool(weight[token].detach().abs().max() < _UNTRAINED_ROW)


def _tokens_added_since_loading(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """Return the tokens whose ids come after every id in the tokenizer's saved files."""
    saved = read_saved_json(getattr(tokenizer, "name_or_path", None), "tokenizer.json")
    if saved is None or not hasattr(tokenizer, "get_added_vocab"):
        return []
    saved_settings = read_saved_json(tokenizer.name_or_path, "tokenizer_config.json") or {}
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
    if read_saved_json(getattr(owner, "name_or_path", None), "config.json") is None:
        # There is nothing to compare with, but resize_token_embeddings() starts a new row at the mean of the old ones.
        return _last_row_is_mean(embedding_weight)
    saved_size = _saved_vocabulary_size(owner)
    return saved_size is not None and getattr(owner.config.get_text_config(), "vocab_size", 0) > saved_size


def _saved_vocabulary_size(owner: nn.Module) -> int | None:
    """The vocabulary size in the config.json that the model was loaded from, if that can be read."""
    saved = read_saved_json(getattr(owner, "name_or_path", None), "config.json") or {}
    saved_size = (saved.get("text_config") or saved).get("vocab_size")
    return saved_size if isinstance(saved_size, int) else None


def _last_row_is_mean(weight: torch.Tensor) -> bool:
    """Whether a matrix's last row is about the mean of its rows, and not zeros. False if its values are not here."""
    if weight.is_meta or is_zero3(weight) or is_dtensor(weight) or len(full_shape(weight)) != 2:
        return False
    last_row = weight[-1].detach()
    mean_row = weight.detach().mean(0)
    if not last_row.any():
        return False
    return bool((last_row - mean_row).norm() < _MEAN_ROW_TOLERANCE * mean_row.norm())
