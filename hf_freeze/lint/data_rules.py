"""Rules about a causal language model's first batches. Each is a function in RULES, and gives at most one finding."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..config.dialect import name_of, name_of_length, python_or_setting, training_rows_of_tokens
from ..findings import Finding
from ..text import some
from .packing import Leak
from .samples import IGNORED, Sample, excerpt, quoted

_LEAST_SAMPLES = 8  # for a rule that goes by a share of them
_NEARLY_ALL = 0.8
# A marker of a turn, and the role that it gives.
_TURN = re.compile(
    r"(?:<\|[^|<>]+\|>|<start_of_turn>)\s*(user|assistant|model)\b|<\|(user|assistant)\|>|\[(/?INST)\]", re.I
)


@dataclass
class SeenData:
    """The first samples of a run, and what is needed to judge them."""

    samples: list[Sample]
    tokenizer: Any  # None if the Trainer has none
    stop_ids: Collection[int]  # at which generation will stop
    stop_strings: Collection[str]  # likewise
    has_chat_template: bool
    # Of some token ids, those that the base model has never learnt and whose embeddings are frozen.
    unlearnable_among: Callable[[Collection[int]], list[int]]
    find_leak: Callable[[], Leak | None]  # between samples, were they packed

    @cached_property
    def special_ids(self) -> set[int]:
        """The tokenizer's control tokens."""
        added = self.tokenizer.added_tokens_decoder
        return {token for token, entry in added.items() if entry.special} | set(self.tokenizer.all_special_ids)

    @cached_property
    def whole_samples(self) -> list[Sample]:
        """Those with labels that were not cut off, which only one that is shorter than the longest can show."""
        longest = max(len(sample.ids) for sample in self.samples)
        return [sample for sample in self.samples if sample.scored and len(sample.ids) < longest]

    @cached_property
    def scores_a_stop_token(self) -> bool:
        return any(label in self.stop_ids for sample in self.samples for label in sample.scored + sample.scored_padding)

    @cached_property
    def scores_a_stop_string(self) -> bool:
        if not self.stop_strings:
            return False
        texts = (self.tokenizer.decode(sample.scored) for sample in self.samples)
        return any(stop in text for text in texts for stop in self.stop_strings)

    @cached_property
    def ending_token(self) -> int | None:
        """The control token in which nearly all whole samples' labels end, before any white space. None if none."""
        endings: Counter[int] = Counter()
        for sample in self.whole_samples:
            visible = [label for label in sample.scored[-3:] if self.tokenizer.decode([label]).strip()]
            endings.update(visible[-1:])
        for token, count in endings.most_common(1):
            if token in self.special_ids and count >= max(_LEAST_SAMPLES, _NEARLY_ALL * len(self.whole_samples)):
                return token
        return None

    def name(self, token: int) -> str:
        return quoted(token, self.tokenizer)

    def show(self, sample: Sample, around: int) -> str:
        return excerpt(sample, self.tokenizer, around)


class Fault(NamedTuple):
    message: str
    fix: str


def no_labels(data: SeenData) -> Fault | None:
    """Most samples have no label, or none but their end token."""
    idle = [sample for sample in data.samples if set(sample.scored) <= set(data.stop_ids)]
    has_enough = len(data.samples) >= _LEAST_SAMPLES or len(idle) == len(data.samples) > 1
    if not has_enough or len(idle) <= len(data.samples) / 2:
        return None
    return Fault(
        f"{len(idle)} of the first {len(data.samples)} samples have no label, or only an end token, so they teach "
        f"nothing. {data.show(idle[0], len(idle[0].ids))}",
        f"If truncation cuts the answers off, raise {name_of_length()}. If a collator looks for a response template, "
        "check that the samples have it.",
    )


def shifted_labels(data: SeenData) -> Fault | None:
    """Each label is the next token already, and the model's loss shifts it once more."""
    total = as_next = as_own = 0
    for sample in data.samples:
        for own, following, label in zip(sample.ids, sample.ids[1:], sample.labels, strict=False):
            if label != IGNORED:
                total, as_next, as_own = total + 1, as_next + (label == following), as_own + (label == own)
    if total < _LEAST_SAMPLES or as_next < 0.95 * total or as_own > total / 2:
        return None
    sample = next(sample for sample in data.samples if sample.scored)
    column = next(column for column, label in enumerate(sample.labels) if column and label != IGNORED)
    return Fault(
        f"{as_next} of {total} labels are the next token already. The model shifts them again, so it learns the token "
        f"after next. {data.show(sample, column)}, where {data.name(sample.ids[column])} has the label "
        f"{data.name(sample.labels[column])}",
        "Do not shift them: labels are a copy of input_ids, with -100 where nothing is to be scored.",
    )


def padding_scored(data: SeenData) -> Fault | None:
    """A tenth of the loss, or more, is for padding."""
    # One label after a sample's end may be meant as its end token.
    padding = sum(max(0, len(sample.scored_padding) - 1) for sample in data.samples)
    total = sum(len(sample.scored) + len(sample.scored_padding) for sample in data.samples)
    if padding <= total / 10:
        return None
    sample = max(data.samples, key=lambda sample: len(sample.scored_padding))
    return Fault(
        f"{padding} of the first {total} labels are for padding, which the model then learns to write. "
        f"{data.show(sample, len(sample.ids))}, and {len(sample.scored_padding)} times "
        f"[{data.name(sample.scored_padding[-1])}]",
        "Set the labels to -100 wherever attention_mask is 0.",
    )


def eos_never_scored(data: SeenData) -> Fault | None:
    """No label is a token at which generation stops: either those are masked, or the samples have none."""
    if data.tokenizer is None or not data.stop_ids or data.scores_a_stop_token or data.ending_token is not None:
        return None
    if data.scores_a_stop_string:
        return None
    never_stops = "so the model will not learn to stop"
    masked = [(sample, column) for sample in data.samples for column in _masked_stop_tokens(sample, data.stop_ids)]
    if len(masked) >= _LEAST_SAMPLES // 2:
        sample, column = masked[0]
        return Fault(
            f"The end token {data.name(sample.ids[column])} follows scored text {len(masked)} times in the first "
            f"{len(data.samples)} samples and is never a label, {never_stops}. {data.show(sample, column)}",
            "The usual cause is pad_token = eos_token, with a collator that masks every pad token. Give the tokenizer "
            "another pad token, or supply labels and use DataCollatorForSeq2Seq.",
        )
    if len(data.whole_samples) >= _LEAST_SAMPLES:
        sample, eos = data.whole_samples[0], some(map(data.name, data.stop_ids))
        return Fault(
            f"None of the first {len(data.samples)} samples has an end token ({eos}) as a label, {never_stops}. "
            f"{data.show(sample, len(sample.ids))}",
            "Add tokenizer.eos_token to the end of each sample.",
        )
    return None


def _masked_stop_tokens(sample: Sample, stop_ids: Collection[int]) -> list[int]:
    """The columns of stop tokens that come straight after a scored token. One that ends a masked prompt does not."""
    columns = range(2, len(sample.ids))
    return [column for column in columns if sample.ids[column] in stop_ids and sample.labels[column - 1] != IGNORED]


def stop_token_missing(data: SeenData) -> Fault | None:
    """The model learns to end its answers with a control token at which generation goes on."""
    if data.tokenizer is None or data.ending_token is None or data.ending_token in data.stop_ids:
        return None
    if data.scores_a_stop_string:
        return None
    ending = [sample for sample in data.whole_samples if data.ending_token in sample.scored[-3:]]
    if any(label in data.stop_ids for sample in ending for label in sample.scored[-3:] + sample.scored_padding):
        return None
    name, stops = data.name(data.ending_token), some(map(data.name, data.stop_ids)) or "no token"
    return Fault(
        f"{len(ending)} of the first {len(data.samples)} samples end in {name}, and generation stops only at {stops}, "
        f"so the saved model will write on after its answer. {data.show(ending[0], len(ending[0].ids))}",
        _how_to_stop_at(data.ending_token, data),
    )


def _how_to_stop_at(token: int, data: SeenData) -> str:
    in_python = f"tokenizer.eos_token = {data.name(token)}, or add {token} to model.generation_config.eos_token_id"
    if name_of("eos_token") is None:
        return (
            f"Choose a template that stops there, or add {token} to eos_token_id in the saved generation_config.json."
        )
    return f"Set {python_or_setting(in_python, eos_token=data.tokenizer.convert_ids_to_tokens(token))}."


def double_bos(data: SeenData) -> Fault | None:
    """Most samples begin with the start token twice."""
    bos = getattr(data.tokenizer, "bos_token_id", None)
    doubled = [sample for sample in data.samples if sample.ids[:2] == [bos, bos]]
    if len(doubled) < 2 or len(doubled) <= len(data.samples) / 2:
        return None
    return Fault(
        f"{len(doubled)} of the first {len(data.samples)} samples begin with the start token twice, and a prompt that "
        f"is served will have it once. {data.show(doubled[0], 0)}",
        "The chat template has added one already: tokenize its text with add_special_tokens=False.",
    )


def no_chat_template(data: SeenData) -> Fault | None:
    """The samples are chats, and the tokenizer that will be saved cannot format one."""
    if data.tokenizer is None or data.has_chat_template:
        return None
    chats = []
    for sample in data.samples:
        turns = _TURN.findall(data.tokenizer.decode(sample.ids))
        if len({"".join(role).lower() for role in turns}) > 1:
            chats.append(sample)
    if len(chats) < max(2, _NEARLY_ALL * len(data.samples)):
        return None
    return Fault(
        f"{len(chats)} of the first {len(data.samples)} samples are chats, and the tokenizer has no chat template, so "
        f"the saved model cannot be given one. {data.show(chats[0], 0)}",
        "Set tokenizer.chat_template to the template that made the samples.",
    )


def new_tokens_frozen(data: SeenData) -> Fault | None:
    """The samples use tokens that the base model has never learnt, and their embeddings do not train."""
    uses = Counter(token for sample in data.samples for token in sample.ids)
    tokens = data.unlearnable_among(uses.keys())
    if not tokens:
        return None
    sample = next(sample for sample in data.samples if tokens[0] in sample.ids)
    return Fault(
        f"The first {len(data.samples)} samples use new tokens ({some(map(data.name, tokens))}) "
        f"{sum(uses[token] for token in tokens)} times, and their embeddings are frozen, so they can never learn. "
        f"{data.show(sample, sample.ids.index(tokens[0]))}",
        f"With PEFT, {training_rows_of_tokens()}. Otherwise let the embedding train.",
    )


def packing_leak(data: SeenData) -> Fault | None:
    """Rows hold several samples with positions of their own, and the model lets each see those before it."""
    leak = data.find_leak() if any(sample.follows_another for sample in data.samples) else None
    if leak is None:
        return None
    return Fault(f"The samples are packed, and the model does not keep them apart: {leak.cause}.", leak.cure)


RULES: dict[str, Callable[[SeenData], Fault | None]] = {
    "no-labels": no_labels,
    "shifted-labels": shifted_labels,
    "padding-scored": padding_scored,
    "eos-never-scored": eos_never_scored,
    "stop-token-missing": stop_token_missing,
    "double-bos": double_bos,
    "no-chat-template": no_chat_template,
    "new-tokens-frozen": new_tokens_frozen,
    "packing-leak": packing_leak,
}
_ERRORS = ("shifted-labels",)  # nobody means these, and the first samples prove them


def judge_data(data: SeenData) -> list[Finding]:
    """The findings of every rule."""
    faults = {code: rule(data) for code, rule in RULES.items()} if data.samples else {}
    return [Finding(code, "error" if code in _ERRORS else "warning", *fault) for code, fault in faults.items() if fault]
