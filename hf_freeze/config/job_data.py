"""Training data as a job has to describe it: where it is, what its rows hold, and how its chats are written out."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

Message = dict[str, Any]  # with a "role" and a "content"
Turns = str | list[Message]  # plain text, or messages
Row = dict[str, Any]


class Kind(Enum):
    """What the rows of a data set hold."""

    TEXT = "texts"
    CHATS = "chats"
    COMPLETIONS = "prompts with completions"
    PAIRS = "pairs of a chosen and a rejected answer"


@dataclass(frozen=True)
class Example:
    """One row, whatever its columns were called. A text or a whole chat is an answer with no prompt."""

    kind: Kind
    prompt: Turns
    answer: Turns  # the chosen one, of a pair
    rejected: Turns = ""
    tools: Any = None  # that a chat may call

    @property
    def is_chat(self) -> bool:
        """Whether it takes a chat template to make text of it."""
        return not isinstance(self.answer, str)

    @property
    def messages(self) -> list[Message]:
        """The whole of a chat."""
        assert isinstance(self.prompt, list) and isinstance(self.answer, list)
        return self.prompt + self.answer

    def as_row(self) -> Row:
        """Return it with the columns that TRL has made usual."""
        rows: dict[Kind, Row] = {
            Kind.TEXT: {"text": self.answer},
            Kind.CHATS: {"messages": self.answer},
            Kind.COMPLETIONS: {"prompt": self.prompt, "completion": self.answer},
            Kind.PAIRS: {"prompt": self.prompt, "chosen": self.answer, "rejected": self.rejected},
        }
        return rows[self.kind] | ({"tools": self.tools} if self.tools else {})


@dataclass(frozen=True)
class DataPlace:
    """A file, a folder or an id on the Hub."""

    path: str
    subset: str | None = None
    split: str | None = None  # None leaves the choice to the reader


@dataclass(frozen=True)
class ChatFormat:
    """How a model's chats are written out."""

    new_template: str | None = None  # ours, for a model that has none
    end_token: str | None = None  # of an answer
    has_new_tokens: bool = False  # the model has a template, and has yet to learn its tokens
    marks_answers: bool = False  # TRL can tell from the template which tokens are the assistant's


@dataclass(frozen=True)
class JobData:
    """All that a framework needs to know to write the keys for some data."""

    place: DataPlace
    kind: Kind
    is_chat: bool
    builder: str | None = None  # the datasets library's name for the format of a file; None if it is no file
    columns: list[str] = field(default_factory=list)  # that train
    has_other_columns: bool = False
    held_out: float = 0  # the share of the rows
    has_long_texts: bool = False  # which have to be split, since cutting them would lose most


SAMPLES = {
    Kind.TEXT: JobData(DataPlace("stanfordnlp/imdb"), Kind.TEXT, is_chat=False),
    Kind.CHATS: JobData(DataPlace("trl-lib/Capybara"), Kind.CHATS, is_chat=True),
    Kind.PAIRS: JobData(DataPlace("trl-lib/tldr-preference"), Kind.PAIRS, is_chat=False),
}
