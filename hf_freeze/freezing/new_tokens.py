"""The tokens that a model has never learnt to read: added ones, and reserved ones with rows of zeros."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..config.dialect import option
from ..engines.tensors import copy_columns, full_shape, is_dtensor, is_zero3
from ..findings import Finding
from ..models.hub import read_saved_json
from ..models.narrowed_weight import is_plain_parameter
from ..models.tree import modules_by_path, path_of, text_config, token_embedding, trains
from ..text import some
from .selection import Selection

# A row counts as equal to the mean row if it is within this share of the mean's norm.
_MEAN_ROW_TOLERANCE = 0.01
_UNTRAINED_ROW = 1e-12  # weight decay has left the reserved tokens of Llama 3 far below this
_COLUMNS_READ = 32  # enough to tell, and on one page of a file
_PLACEHOLDER_SETTING = re.compile(r"(image|video|audio)_token_(id|index)")


class UnlearntTokens:
    """What a model's embedding and files show of the tokens that it has never learnt to read."""

    def __init__(self, model: nn.Module, tokenizer: Any, may_gather: bool) -> None:
        """With `may_gather`, all ranks create it. Without, a ZeRO-3 embedding is not looked at."""
        embedding = token_embedding(model)
        self._rows = _first_columns(getattr(embedding, "weight", None), may_gather)
        self._never_read = _never_read(model, tokenizer) | {getattr(embedding, "padding_idx", None)}
        # resize_token_embeddings() starts a row at the mean of the old ones, and that may have been saved since.
        mean_row = self._rows.mean(0)
        at_the_mean = _where((self._rows - mean_row).norm(dim=1) < _MEAN_ROW_TOLERANCE * mean_row.norm())
        self.new = (_added_to_tokenizer(tokenizer) | _added_to_config(model) | at_the_mean) - self._never_read
        self.zeros = _where((self._rows.abs() <= _UNTRAINED_ROW).all(1)) - self._never_read

    def alike_among(self, tokens: Collection[int]) -> set[int]:
        """Return those of the tokens that have the very same row as another of them."""
        tokens_by_row = defaultdict(list)
        for token in tokens:
            if token < len(self._rows) and token not in self._never_read:
                tokens_by_row[self._rows[token].numpy().tobytes()].append(token)
        return {token for alike in tokens_by_row.values() if len(alike) > 1 for token in alike}


def _first_columns(weight: Any, may_gather: bool) -> torch.Tensor:
    """Copy a few columns of an embedding to the host. There are no rows if it has no values to judge."""
    no_rows = torch.empty(0, _COLUMNS_READ)
    if not can_be_read(weight) or len(full_shape(weight)) != 2 or (is_zero3(weight) and not may_gather):
        return no_rows
    rows = copy_columns(weight, slice(_COLUMNS_READ))
    return rows if rows.any() else no_rows


def _where(condition: torch.Tensor) -> set[int]:
    return set(condition.nonzero().flatten().tolist())


def placeholders(model: nn.Module) -> set[int]:
    """Return the ids that an image or a sound takes the place of."""
    settings = vars(model.config) if hasattr(model, "config") else {}
    return {value for name, value in settings.items() if _PLACEHOLDER_SETTING.fullmatch(name)}


def _never_read(model: nn.Module, tokenizer: Any) -> set[int | None]:
    """Return the ids whose embeddings have nothing to learn: placeholders, and padding that is not also the end."""
    padding = {getattr(owner, "pad_token_id", None) for owner in (tokenizer, text_config(model))}
    return padding - {getattr(tokenizer, "eos_token_id", None)} | placeholders(model)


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
    unlearnt = UnlearntTokens(model, tokenizer, may_gather=False)
    return sorted((unlearnt.new | unlearnt.zeros).intersection(used))


def frozen_new_tokens(model: nn.Module, selection: Selection) -> list[Finding]:
    """For a loop whose data we never see: warn if the embedding is frozen, though it has grown since loading."""
    owner = modules_by_path(model)[selection.stack.model_path]
    embedding = token_embedding(owner)
    if not selection.freezes_input or embedding is None or trains(embedding):
        return []
    added = UnlearntTokens(owner, None, may_gather=False).new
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


def _added_to_config(model: nn.Module) -> set[int]:
    """Return the ids by which the model's vocabulary has grown since it was loaded."""
    saved = read_saved_json(getattr(model, "name_or_path", None), "config.json") or {}
    saved_size = (saved.get("text_config") or saved).get("vocab_size")
    if not isinstance(saved_size, int):
        return set()
    return set(range(saved_size, getattr(model.config.get_text_config(), "vocab_size", 0)))
