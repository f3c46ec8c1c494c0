"""The tokens that a model has never learnt to read: those added since it was loaded, and those with rows of zeros."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..config.dialect import option
from ..engines.tensors import full_shape, gathered, is_dtensor, is_zero3
from ..findings import Finding
from ..models.hub import read_saved_json
from ..models.narrowed_weight import is_plain_parameter
from ..models.tree import modules_by_path, path_of, text_config, token_embedding, trains
from ..text import some
from .selection import Selection

# A row counts as equal to the mean row if it is within this share of the mean's norm.
_MEAN_ROW_TOLERANCE = 0.01
_MOST_ROWS_AT_THE_MEAN = 2**13
_UNTRAINED_ROW = 1e-12  # weight decay has left the reserved tokens of Llama 3 far below this
_PLACEHOLDER_SETTING = re.compile(r"(image|video|audio)_token_(id|index)")


def new_tokens(model: nn.Module, tokenizer: Any) -> set[int]:
    """Return the ids that were added to the tokenizer or the embedding since the model was loaded."""
    weight = getattr(token_embedding(model), "weight", None)
    if weight is None or len(full_shape(weight)) != 2:
        return set()
    return (_added_to_tokenizer(tokenizer) | _added_to_embedding(model, weight)) - _never_read(model, tokenizer)


def placeholders(model: nn.Module) -> set[int]:
    """Return the ids that an image or a sound takes the place of."""
    settings = vars(model.config) if hasattr(model, "config") else {}
    return {value for name, value in settings.items() if _PLACEHOLDER_SETTING.fullmatch(name)}


def _never_read(model: nn.Module, tokenizer: Any) -> set[int | None]:
    """Return the ids whose embeddings have nothing to learn: placeholders, and padding that is not also the end."""
    padding = {getattr(owner, "pad_token_id", None) for owner in (tokenizer, text_config(model))}
    return padding - {getattr(tokenizer, "eos_token_id", None)} | placeholders(model)


def rows_of_zeros(model: nn.Module, tokenizer: Any) -> set[int]:
    """Return the ids whose embeddings are zeros, as reserved tokens' may be. Under ZeRO-3 all ranks call it."""
    embedding = token_embedding(model)
    weight: Any = getattr(embedding, "weight", None)
    if not can_be_read(weight) or len(full_shape(weight)) != 2:
        return set()
    with gathered(weight):
        begin_with_zero = (weight.detach()[:, 0].abs() <= _UNTRAINED_ROW).nonzero().flatten()
        rows = weight.detach()[begin_with_zero].cpu()
    zeros = set(begin_with_zero.cpu()[(rows.abs() <= _UNTRAINED_ROW).all(1)].tolist())
    return zeros - _never_read(model, tokenizer) - {getattr(embedding, "padding_idx", None)}


def can_be_read(weight: Any) -> bool:
    """Whether this is a weight whose values are here, or can be gathered."""
    return is_plain_parameter(weight) and not weight.is_meta and not is_dtensor(weight)


def unlearnable_tokens(model: nn.Module, tokenizer: Any, used: Collection[int]) -> list[int]:
    """Return those of the `used` ids whose embeddings are frozen, though the model has never learnt them.

    It asks no other rank anything.
    """
    embedding = token_embedding(model)
    if embedding is None or trains(embedding):
        return []
    zeros = set() if is_zero3(getattr(embedding, "weight", None)) else rows_of_zeros(model, tokenizer)
    return sorted((new_tokens(model, tokenizer) | zeros).intersection(used))


def frozen_new_tokens(model: nn.Module, selection: Selection) -> list[Finding]:
    """For a loop whose data we never see: warn if the embedding is frozen, though it has grown since loading."""
    owner = modules_by_path(model)[selection.stack.model_path]
    embedding = token_embedding(owner)
    if not selection.freezes_input or embedding is None or trains(embedding):
        return []
    added = new_tokens(owner, None)
    if not added:
        return []
    path = path_of(embedding, model)
    message = f"The new tokens {some(sorted(added))} are frozen with {path}, so they can never learn."
    fix = f"If the data has them, pass {option(f'keep=[{path!r}]', freeze_keep=path)}."
    return [Finding("new-tokens-frozen", "warning", message, fix)]


def _added_to_tokenizer(tokenizer: Any) -> set[int]:
    """Return the ids that come after every id in the tokenizer's saved files."""
    saved = read_saved_json(getattr(tokenizer, "name_or_path", None), "tokenizer.json")
    if saved is None or not hasattr(tokenizer, "get_added_vocab"):
        return set()
    saved_settings = read_saved_json(tokenizer.name_or_path, "tokenizer_config.json") or {}
    saved_vocabulary = saved.get("model", {}).get("vocab", ())
    saved_ids = [len(saved_vocabulary) - 1]
    saved_ids += [token["id"] for token in saved.get("added_tokens", ())]
    saved_ids += map(int, saved_settings.get("added_tokens_decoder", ()))
    last_saved_id = max(saved_ids)
    return {token for token in tokenizer.get_added_vocab().values() if token > last_saved_id}


def _added_to_embedding(model: nn.Module, weight: torch.Tensor) -> set[int]:
    """Return the ids by which the model's vocabulary has grown since it was loaded."""
    saved = read_saved_json(getattr(model, "name_or_path", None), "config.json")
    if saved is None:
        # There is nothing to compare with, but resize_token_embeddings() starts a new row at the mean of the old ones.
        return _last_rows_at_the_mean(weight)
    saved_size = (saved.get("text_config") or saved).get("vocab_size")
    if not isinstance(saved_size, int):
        return set()
    return set(range(saved_size, getattr(model.config.get_text_config(), "vocab_size", 0)))


def _last_rows_at_the_mean(weight: torch.Tensor) -> set[int]:
    """Return those of a matrix's last rows that are about the mean of all. None if its values are not here."""
    if weight.is_meta or is_zero3(weight) or is_dtensor(weight):
        return set()
    mean_row = weight.detach().mean(0)
    first = max(0, len(weight) - _MOST_ROWS_AT_THE_MEAN)
    distances = (weight.detach()[first:] - mean_row).norm(dim=1)
    at_the_mean = (distances < _MEAN_ROW_TOLERANCE * mean_row.norm()).nonzero().flatten()
    return set((first + at_the_mean).tolist())
