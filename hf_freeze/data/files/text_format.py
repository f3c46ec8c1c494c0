"""How a model reads examples: its tokenizer, its chat template or ours, and which tokens are the answers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ...config.job_data import ChatFormat, Example, Kind, Message
from ...config.plain_template import plain_template
from ...config.values import token_ids
from ...findings import FreezeError
from ...models.meta import load_config, without_upstream_logs
from ...text import cause

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_ANSWER = "It is so"
_SHORT_CHAT = [{"role": "user", "content": "Is it?"}, {"role": "assistant", "content": _ANSWER}]


class Encoded(NamedTuple):
    """An example's tokens."""

    ids: list[int]
    scored: list[int]  # the places of those that count: the answers, or all of a text but its first

    @property
    def first_answer_length(self) -> int:
        return shared_length(self.scored, range(self.scored[0], len(self.ids)))


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Count the items with which both start."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def load_tokenizer(model: str, trust_remote_code: bool) -> Any:
    """Load the tokenizer of a Hub id, a folder, or the folder of a config.json."""
    from transformers import AutoTokenizer

    home = Path(model).parent if Path(model).is_file() else Path(model)
    has_files = any((home / name).exists() for name in (*_VOCABULARY_FILES, "tokenizer_config.json"))
    if home.is_dir() and not has_files:  # transformers 5 would make one that knows no word
        raise FreezeError(f"{home} has no tokenizer, and the data cannot be read without one. Save the model's there.")
    try:
        with without_upstream_logs():
            return AutoTokenizer.from_pretrained(home if home.is_dir() else model, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise FreezeError(f"Cannot load the tokenizer of {model} ({cause(error)}).") from error


def text_format_of(model: str, trust_remote_code: bool) -> "TextFormat":
    """Load all that it takes to write examples out for a model, and none of its weights."""
    from transformers import GenerationConfig

    config = load_config(model, trust_remote_code)
    text_config = config.get_text_config()
    configs = [config, text_config]
    with suppress(Exception), without_upstream_logs():  # not every model has one
        configs.append(GenerationConfig.from_pretrained(config.name_or_path))
    stop_ids: set[int] = set()
    for each in configs:
        stop_ids |= token_ids(getattr(each, "eos_token_id", None))
    longest = getattr(text_config, "max_position_embeddings", None)
    return TextFormat(load_tokenizer(model, trust_remote_code), frozenset(stop_ids), longest)


def adds_bos(tokenizer: Any) -> bool:
    """Whether the tokenizer puts a start token before each text."""
    return bool(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])


@dataclass
class TextFormat:
    """Writes examples out for one model."""

    tokenizer: Any
    stop_ids: frozenset[int] = frozenset()  # as its config and its generation config name them
    longest_sequence: int | None = None  # that it takes

    @cached_property
    def our_template(self) -> str:
        if self.tokenizer.eos_token is None:
            raise FreezeError("The tokenizer has no end token, so the model could not learn to end an answer.")
        return plain_template(adds_bos(self.tokenizer))

    @cached_property
    def chat(self) -> ChatFormat:
        """How its chats are written out."""
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            return ChatFormat(self.our_template, tokenizer.eos_token, marks_answers=True)
        end = self._end_of_an_answer()
        # A base model is often published with its chat model's template. It does not stop at the end of a turn.
        has_new_tokens = end is not None and end not in {tokenizer.eos_token_id, *self.stop_ids}
        end_token = None if end is None else tokenizer.convert_ids_to_tokens(end)
        return ChatFormat(None, end_token, has_new_tokens, self._marks_answers())

    def _end_of_an_answer(self) -> int | None:
        """The first control token that the template puts after one."""
        with suppress(FreezeError):
            _, found, after = self.render(_SHORT_CHAT, template=None).partition(_ANSWER)
            control_ids = self.tokenizer.added_tokens_decoder
            ids = self._ids(after, add_special_tokens=False) if found else []
            return next((token for token in ids if token in control_ids and str(control_ids[token]).strip()), None)
        return None

    def _marks_answers(self) -> bool:
        """Whether the template marks them itself, or the installed TRL has a variant of it that does."""
        if "endgeneration" in str(self.tokenizer.chat_template):
            return True
        with suppress(Exception), without_upstream_logs():
            from trl.chat_template_utils import get_training_chat_template

            return "endgeneration" in str(get_training_chat_template(self.tokenizer))
        return False

    def render(self, messages: list[Message], template: str | None, **options: Any) -> str:
        """Write messages out with a template, or else with the tokenizer's. Templates run in a sandbox."""
        try:
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))
        except Exception as error:
            raise FreezeError(f"the chat template refuses this chat ({cause(error)}).") from error

    def _chat_text(self, example: Example, messages: list[Message], asks: bool = False) -> str:
        template = None if self.tokenizer.chat_template else self.our_template
        if template and (example.tools or any("tool_calls" in message for message in messages)):
            raise FreezeError("this chat calls tools, and the model has no chat template to write those out.")
        tools = example.tools if isinstance(example.tools, list) else None
        return self.render(messages, template, add_generation_prompt=asks, tools=tools)

    def as_plain_text(self, pair: Example) -> Example:
        """Write a pair of chats out, without the start token that the tokenizer will add."""
        assert isinstance(pair.prompt, list)
        prompt = self._chat_text(pair, pair.prompt, asks=True)
        wholes = [self._chat_text(pair, each.messages) for each in (pair, replace(pair, answer=pair.rejected))]
        start = self.tokenizer.bos_token if adds_bos(self.tokenizer) else ""
        return Example(pair.kind, prompt.removeprefix(start), *(whole.removeprefix(prompt) for whole in wholes))

    def length(self, example: Example) -> int:
        """Count an example's tokens. Of a pair, the longer one counts."""
        if example.kind is Kind.PAIRS:
            return max(len(self._whole(each)) for each in (example, replace(example, answer=example.rejected)))
        return len(self._whole(example))

    def encode(self, example: Example, longest: int) -> Encoded:
        """Return an example's first tokens, and which are scored. Of a pair, that is the chosen answer."""
        if example.kind is Kind.TEXT:  # which may be a piece of a longer one, so no end is added
            ids = self._ids(str(example.answer))[:longest]
            return Encoded(ids, list(range(1, len(ids))))
        ids = self._whole(example)[:longest]
        if not example.is_chat:
            return Encoded(ids, list(range(max(1, shared_length(ids, self._ids(str(example.prompt)))), len(ids))))

        scored: set[int] = set()
        for turn in range(max(1, len(example.prompt)), len(example.messages)):
            if example.messages[turn]["role"] == "assistant":
                scored.update(self._places_of_turn(example, turn, ids))
        return Encoded(ids, sorted(scored))

    def _places_of_turn(self, example: Example, turn: int, ids: list[int]) -> range:
        """Return where an answer is among its chat's `ids`."""

        def first_turns(count: int, asks: bool = False) -> list[int]:
            return self._ids(self._chat_text(example, example.messages[:count], asks), add_special_tokens=False)

        start, as_last = max(1, shared_length(ids, first_turns(turn, asks=True))), first_turns(turn + 1)
        end = shared_length(ids, as_last)
        if end < min(len(ids), len(as_last)):  # Qwen3's template writes an answer otherwise once another turn follows
            added = self.tokenizer.added_tokens_decoder
            markers = [token for token in as_last if token in added]
            up_to_next_turn = ids[start : shared_length(ids, first_turns(turn + 2))]
            if markers and markers[-1] in up_to_next_turn:
                end = start + up_to_next_turn.index(markers[-1]) + 1
        return range(start, end)

    def _whole(self, example: Example) -> list[int]:
        if example.is_chat:
            return self._ids(self._chat_text(example, example.messages), add_special_tokens=False)
        ids, end = self._ids(f"{example.prompt}{example.answer}"), self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _ids(self, text: str, **options: Any) -> list[int]:
        return list(self.tokenizer(text, verbose=False, **options)["input_ids"])
