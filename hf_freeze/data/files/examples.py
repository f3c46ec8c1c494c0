"""From a row, with any of the usual names for its columns, to an example."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from ...config.job_data import Example, Kind, Message, Row, Turns
from ...findings import FreezeError
from ...text import some
from .row_source import RowSource
from .text_format import shared_length

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
# These are turns of a chat. A "prompt" with a "completion" is plain text that goes on, as it is for TRL.
_QUESTION_COLUMNS = ("instruction", "question", "problem", "query", "input", "prompt")
_ANSWER_COLUMNS = ("output", "response", "completion", "solution", "answer")  # the fullest first
_SYSTEM_COLUMNS = ("system", "system_prompt")
_SWITCHES_OF_A_TURN = ("weight", "train", "training", "loss")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_USUAL_COLUMNS = "text; messages; prompt and completion; question and answer; or prompt, chosen and rejected"


def examples_in(source: RowSource) -> Iterator[tuple[Row, Example]]:
    """Yield each row with its example. All are of the first one's form."""
    first = None
    for index, row in enumerate(source):
        try:
            example = example_of(row)
            first = first or example
            if (example.kind, example.is_chat) != (first.kind, first.is_chat):
                raise FreezeError(f"this row is not of the same form as the first, which is one of {first.kind.value}.")
        except FreezeError as error:
            raise FreezeError(f"{source.where(index)}: {error}") from error
        yield row, example
    if first is None:
        raise FreezeError(f"{source.place.path} has no rows.")


def example_of(row: Row) -> Example:
    """Read a row by the names of its columns."""
    # The library fills missing ones in with None.
    row = {str(name).strip().lower(): value for name, value in row.items() if value is not None}
    if any(row.get(name) for name in ("image", "images", "audio", "audios", "video", "videos")):
        raise FreezeError("only text is read, and this row has pictures or sound.")
    if "rejected_messages" in row or "rejected_response" in row:
        return _swifts_pair(row)
    if "chosen" in row or "rejected" in row:
        return _pair(row)
    if isinstance(row.get("label", row.get("kto_tag")), bool) and "text" not in row:
        raise FreezeError("answers that are labelled good or bad, as for KTO, are not read.")
    if column := _first_of(_CHAT_COLUMNS, row):
        return Example(Kind.CHATS, [], _answered(_chat(row, column)), tools=row.get("tools"))
    if "prompt" in row and "completion" in row:
        if isinstance(row["prompt"], str) and not _system(row):
            return Example(Kind.COMPLETIONS, row["prompt"], _text(row, "completion"))
        prompt = _question(row) if isinstance(row["prompt"], str) else _chat(row, "prompt")
        return Example(Kind.COMPLETIONS, prompt, _answer(row, "completion"), tools=row.get("tools"))
    if _first_of(_QUESTION_COLUMNS, row) and (column := _first_of(_ANSWER_COLUMNS, row)):
        return Example(Kind.CHATS, [], _question(row) + _answer(row, column))
    if "text" in row:
        return Example(Kind.TEXT, "", _text(row, "text", may_be_blank=True))
    raise FreezeError(f"this row has {some(row, 6) or 'nothing'}, and needs the columns {_USUAL_COLUMNS}.")


def unused_columns(row: Row) -> set[str]:
    """Return those of a row's columns that have a value, and without which its example is the same."""
    example, unused = example_of(row), set()
    for name in row:
        with suppress(FreezeError):
            if row[name] and example_of({**row, name: None}) == example:
                unused.add(name)
    return unused


def _first_of(columns: tuple[str, ...], row: Row) -> str | None:
    return next((column for column in columns if column in row), None)


def _pair(row: Row) -> Example:
    if "chosen" not in row or "rejected" not in row:
        raise FreezeError("a pair needs both chosen and rejected.")
    chat_column = _first_of(_CHAT_COLUMNS, row)
    if isinstance(row["chosen"], list) and len(row["chosen"]) > 1:  # each is the whole chat
        prompt, *answers = _split_off_start(_chat(row, "chosen"), _chat(row, "rejected"))
        if prompt:
            return Example(Kind.PAIRS, prompt, *map(_answered, answers))
    if isinstance(row.get("prompt"), str) and isinstance(row["chosen"], str) and not _system(row):
        return Example(Kind.PAIRS, row["prompt"], _text(row, "chosen"), _text(row, "rejected"))
    if isinstance(row.get("prompt"), list):
        prompt = _chat(row, "prompt")
    elif chat_column:
        prompt = _chat(row, chat_column)
    elif _first_of(_QUESTION_COLUMNS, row):
        prompt = _question(row)
    else:  # each is the whole text
        return Example(Kind.PAIRS, *_split_off_words(_text(row, "chosen"), _text(row, "rejected")))
    return Example(Kind.PAIRS, prompt, _answer(row, "chosen"), _answer(row, "rejected"))


def _swifts_pair(row: Row) -> Example:
    """ms-swift has the chosen answer as the end of an ordinary chat."""
    chosen = example_of({name: value for name, value in row.items() if not name.startswith("rejected")})
    if chosen.kind is not Kind.CHATS:
        raise FreezeError("a rejected answer needs a chat beside it.")
    *prompt, answer = chosen.messages
    rejected = _answer(row, "rejected_messages" if "rejected_messages" in row else "rejected_response")
    return Example(Kind.PAIRS, prompt, _answered([answer]), rejected[-1:])


def _split_off_start(chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """Return what two sequences start with, and the rest of each, which is never empty."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _split_off_words(chosen: str, rejected: str) -> tuple[Turns, Turns, Turns]:
    """Likewise for two texts, before a space, which belongs to the next word's token."""
    start, _, _ = _split_off_start(chosen, rejected)
    shared = max(0, start.rfind(" "))
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _text(row: Row, column: str, may_be_blank: bool = False) -> str:
    value = row[column]
    # The library gives a column one type, so it may have made these of what was written.
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        return json.dumps(value).removesuffix(".0")
    if not isinstance(value, str):
        raise FreezeError(f"{column} has to be text, and is of the type {type(value).__name__}.")
    if not (value.strip() or may_be_blank):
        raise FreezeError(f"{column} is empty. Fill it in, or delete the row.")
    return value


def _system(row: Row) -> list[Message]:
    column = next((column for column in _SYSTEM_COLUMNS if row.get(column)), None)
    return [{"role": "system", "content": _text(row, column)}] if column else []


def _chat(row: Row, column: str) -> list[Message]:
    """Return a column's messages, after the row's system prompt unless they have one."""
    messages = _messages(row, column)
    return messages if any(message["role"] == "system" for message in messages) else _system(row) + messages


def _question(row: Row) -> list[Message]:
    """Make turns of a system prompt, earlier turns as Alpaca's format has them, and a question with its context."""
    turns = _system(row)
    history = row.get("history") or []
    for earlier in history if isinstance(history, list) else [history]:
        if not (isinstance(earlier, list) and len(earlier) == 2 and all(isinstance(text, str) for text in earlier)):
            raise FreezeError("history has to be a list of questions and answers, each in a list of two.")
        turns += [{"role": "user", "content": earlier[0]}, {"role": "assistant", "content": earlier[1]}]
    # Beside another of these, a "prompt" repeats it in some template.
    columns = [column for column in _QUESTION_COLUMNS[:-1] if column in row] or ["prompt"]
    parts = dict.fromkeys(_text(row, column, may_be_blank=True) for column in (*columns, "context") if column in row)
    return [*turns, {"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]


def _answer(row: Row, column: str) -> list[Message]:
    if isinstance(row[column], list | dict):
        return _answered(_messages(row, column))
    return [{"role": "assistant", "content": _text(row, column)}]


def _answered(messages: list[Message]) -> list[Message]:
    if not any(message["role"] == "assistant" for message in messages):
        raise FreezeError("this chat has no answer of the assistant's, so it teaches nothing. Delete the row.")
    return messages


def _messages(row: Row, column: str) -> list[Message]:
    turns = [row[column]] if isinstance(row[column], dict) else row[column]
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise FreezeError(f"{column} has to be a list of messages, each with a role and a content.")
    return [_message(turn) for turn in turns]


def _message(turn: Message) -> Message:
    """Return a message under the usual names. ShareGPT's are "from" and "value"."""
    message = {name: value for name, value in turn.items() if value is not None}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    role = _ROLES.get(str(role).lower(), str(role).lower())
    if role not in _KNOWN_ROLES:
        raise FreezeError(f"a message has the role {role[:40]!r}. The roles are {', '.join(_KNOWN_ROLES)}.")
    if role == "assistant" and any(message.get(switch) in (0, False) for switch in _SWITCHES_OF_A_TURN):
        raise FreezeError("an answer is marked as not to be learnt, and every answer would be. Delete it or the mark.")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if content is None and message.get("tool_calls"):
        return message
    if not isinstance(content, str):
        raise FreezeError(f"a message of the {role} has no text as its content.")
    return message | {"role": role, "content": content}
