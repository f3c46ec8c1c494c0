"""Which of the data's tokens a frozen embedding or head keeps from being learnt, and what has to train for them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from ..config.options import FreezeOptions
from ..engines.tensors import full_shape
from ..models.tree import modules_by_path, parameters_by_name, path_of, token_embedding
from ..text import some
from .head import can_untie_and_serve, find_head, is_head_tied
from .new_tokens import UnlearntTokens, can_be_read, placeholders
from .selection import Selection
from .token_use import TokenUse, count_tokens
from .twin_tokens import HeadRows, Twins

# Of the samples. A rarer token that pretraining has neglected is not worth a head's memory.
_SHARE_WORTH_LEARNING = 0.1
_SHARE_OF_A_MARKER = 0.5
_MOST_SPECIAL_TOKENS = 512  # to look up before any data has been seen


@dataclass(frozen=True)
class Exemptions:
    """What trains for the sake of some tokens, in the terms of FreezeTopN's arguments."""

    untie_head: bool = False
    keep: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.untie_head or bool(self.keep)

    def applied_to(self, options: FreezeOptions) -> FreezeOptions:
        return replace(options, untie_head=options.untie_head or self.untie_head, keep=(*options.keep, *self.keep))


@dataclass(frozen=True)
class BlockedTokens:
    """The tokens of some samples that cannot be learnt while the embedding and the head stay as they are."""

    unread: set[int]  # among the inputs, with an embedding that was never learnt
    unsaid: set[int]  # among the labels, with a row in the head that is new
    twins: dict[int, Twins]  # among the labels
    markers: set[int]  # those of the twins that seem to structure the samples, as the end of a turn does

    @property
    def as_labels(self) -> set[int]:
        return self.unsaid | self.twins.keys()


class TokenNeeds:
    """What is known of a model's tokens under one selection. Under ZeRO-3 all ranks create it."""

    def __init__(self, model: nn.Module, selection: Selection, could_train: Collection[str], tokenizer: Any) -> None:
        """`could_train` names the weights that would train but for our freeze."""
        self._model, self._tokenizer = model, tokenizer
        owner = modules_by_path(model)[selection.stack.model_path]
        self._is_encoder_decoder = getattr(getattr(owner, "config", None), "is_encoder_decoder", False)
        self._embedding, self._head = token_embedding(owner), find_head(model).module

        weights = parameters_by_name(model)
        frozen = {weights[name] for name in selection.frozen}
        ours = {weights[name] for name in selection.requested if name in could_train}
        self._is_embedding_frozen = _has_matrices_among(self._embedding, frozen)
        self._is_head_frozen = _has_matrices_among(self._head, frozen)
        self.froze_embedding = _has_matrices_among(self._embedding, ours)
        self.froze_head = _has_matrices_among(self._head, ours)

        self._placeholders = placeholders(owner)
        self._added = set(tokenizer.get_added_vocab().values()) if hasattr(tokenizer, "get_added_vocab") else set()
        self._unlearnt = UnlearntTokens(owner, tokenizer, may_gather=True) if self.may_block else None
        self._new = self._unlearnt.new if self._unlearnt else set()
        head_weight = getattr(self._head, "weight", None)
        self._head_rows = HeadRows(head_weight) if self._is_head_frozen and can_be_read(head_weight) else None

    @property
    def may_block(self) -> bool:
        """Whether the embedding or the head is frozen."""
        return self._is_embedding_frozen or self._is_head_frozen

    @cached_property
    def suspects(self) -> BlockedTokens:
        """The new and the special tokens that would be blocked, were they in even one sample."""
        special = Counter([*self._new, *sorted(self._added)[:_MOST_SPECIAL_TOKENS]])
        return self.blocked_in(TokenUse(inputs=special, labels=special, n_samples=1))

    def count(self, rows: Iterable[Mapping[str, Any]], are_collated: bool) -> TokenUse:
        """Count the tokens of a data set's rows, or of batches."""
        return count_tokens(rows, self._is_encoder_decoder, are_collated)

    def blocked_in(self, use: TokenUse) -> BlockedTokens:
        """Return those of the samples' tokens that are blocked, whoever froze what blocks them."""
        unread: set[int] = set()
        if self._is_embedding_frozen and self._unlearnt:
            read = self._prominent(use.inputs, use.n_samples * _SHARE_WORTH_LEARNING)
            unread = read & (self._new | self._unlearnt.zeros) | self._unlearnt.alike_among(read)
        unsaid = self._new & use.labels.keys() if self._is_head_frozen else set()
        said = self._prominent(use.labels, use.n_samples * _SHARE_WORTH_LEARNING)
        twins = self._head_rows.twins_of(said) if self._head_rows else {}
        markers = twins.keys() & self._prominent(use.labels, use.n_samples * _SHARE_OF_A_MARKER)
        return BlockedTokens(unread, unsaid, twins, markers)

    def _prominent(self, counts: Counter[int], least_count: float) -> set[int]:
        """Those of the counted tokens that are new, or special to the tokenizer, or in so many samples."""
        frequent = {token for token, count in counts.items() if count >= max(2, least_count)}
        return (frequent | (counts.keys() & (self._added | self._new))) - self._placeholders

    def exemptions_for(self, blocked: BlockedTokens) -> Exemptions:
        """Return the least that must train, of what we would freeze, for these tokens to be learnt."""
        keep = []
        if blocked.unread and self.froze_embedding:
            keep.append(path_of(self._embedding, self._model))
        is_tied = is_head_tied(self._model)
        if not ((blocked.unsaid or blocked.twins) and self.froze_head) or (is_tied and keep):
            return Exemptions(keep=tuple(keep))
        # A copy of its own keeps backward out of the frozen layers.
        if is_tied and can_untie_and_serve(self._model):
            return Exemptions(untie_head=True)
        return Exemptions(keep=(*keep, path_of(self._head, self._model)))

    def names(self, tokens: Collection[int]) -> str:
        """List tokens by their text if the tokenizer knows it, or else by their ids."""
        to_text = getattr(self._tokenizer, "convert_ids_to_tokens", None)
        return some(repr((to_text and to_text(token)) or token) for token in sorted(tokens))


def _has_matrices_among(module: nn.Module | None, weights: set[nn.Parameter]) -> bool:
    """Whether the module has matrices, and all of them are among the weights."""
    matrices = [] if module is None else [weight for weight in module.parameters() if len(full_shape(weight)) > 1]
    return bool(matrices) and weights.issuperset(matrices)
