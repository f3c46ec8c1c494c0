"""The user's data as one framework will train on it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from ...config.frameworks import Framework, Keys
from ...config.job_data import ChatFormat, DataPlace, Example, JobData, Kind, Row
from ...config.tasks import TASKS
from ...config.words import FlagReader
from ...data.files.data_sample import DataSample
from ...data.files.examples import examples_in, unused_columns
from ...data.files.text_format import TextFormat
from ...findings import FreezeError
from ...text import size, some
from ..data_lengths import DataLengths

_MOST_ROWS_MEASURED, _MOST_TOKENS_MEASURED = 2000, 2_000_000
_ROWS_FOR_COLUMNS = 20
MAX_COPY_BYTES = 2 * 2**30
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200
_HELD_OUT_OF_UNKNOWN = 0.01


class TrainingData:
    """A sample of the data, the model's way to write it out, and the framework that is to read it."""

    def __init__(
        self, sample: DataSample, text: TextFormat, framework: Framework, given: FlagReader, is_new: bool
    ) -> None:
        """`given` are the user's flags, and `is_new` says that they do not name this data."""
        self.sample, self.text, self.framework = sample, text, framework
        going = framework.keys_for_other_data(given.flags, sample.kind) if is_new else ()
        self._has_own_template = any(key in given and key not in going for key in framework.template_keys)
        is_split = sample.kind is Kind.TEXT and framework.splits_long_texts(given, is_new)
        self.lengths = DataLengths(self._measure(), sample.n_rows, is_text=is_split)
        rows = sample.rows[:_MOST_ROWS_MEASURED] if self.is_written_out else sample.rows
        self._wanted_rows = [sample.apply(self._row_of, sampled) for sampled in rows]

    def _measure(self) -> tuple[int, ...]:
        tokens: list[int] = []
        for sampled in self.sample.rows[:_MOST_ROWS_MEASURED]:
            tokens.append(self.sample.apply(self.text.length, sampled))
            if sum(tokens) > _MOST_TOKENS_MEASURED:
                break
        return tuple(tokens)

    def summary(self, seq_len: int) -> list[str]:
        """Lines on what the data is, and on how it is read."""
        sample, tokens = self.sample, self.lengths.tokens
        if sample.is_whole:
            rows = f"{sample.n_rows:,}"
        else:
            rows = f"about {sample.n_rows:,}" if sample.n_rows else f"more than {len(sample.rows):,}"
        split = f" in its split {sample.source.place.split}" if sample.source.place.split else ""
        lines = [
            f"The data has {rows} {sample.kind.value}{split}, of {fmean(tokens):,.0f} tokens on average. "
            f"A length of {seq_len:,} {self.lengths.what_is_cut(seq_len)}."
        ]
        if unused := set.union(*(unused_columns(sampled.row) for sampled in sample.rows[:_ROWS_FOR_COLUMNS])):
            lines.append(f"Its columns {some(sorted(unused), 9)} are not used.")
        is_plain = sample.kind is not Kind.TEXT and not self.framework.uses_template(sample.kind, sample.is_chat)
        if is_plain and self.text.tokenizer.chat_template:
            lines.append('Its prompts are plain text. For the chat template to apply, name that column "question".')
        return lines

    def task_keys(self, given: FlagReader) -> Keys:
        """Return the keys that have the framework train on this kind of data. Raise if the flags ask for another."""
        framework, kind = self.framework, self.sample.kind
        if not any(key in given for key in framework.task_keys):
            return framework.keys_by_kind.get(kind, {})
        task = framework.task(given)
        has_task_for_text = Kind.TEXT in framework.keys_by_kind
        if kind is Kind.PAIRS:
            is_suited = task in TASKS and TASKS[task].sequences == 2
        else:
            is_suited = task == ("pt" if kind is Kind.TEXT and has_task_for_text else "sft")
        if not is_suited:
            keys = " and ".join(key for key in framework.task_keys if key in given)
            raise FreezeError(
                f"{self.sample.source.place.path} has {kind.value}, and {keys} asks for {task} training. Take that "
                "out, or give other data."
            )
        return {}

    # The rows

    @property
    def chat(self) -> ChatFormat | None:
        """The format that the job has to ask for. None if no template is used, or the user has chosen one."""
        uses_template = self.framework.uses_template(self.sample.kind, self.sample.is_chat)
        return self.text.chat if uses_template and not (self.is_written_out or self._has_own_template) else None

    @property
    def is_written_out(self) -> bool:
        """Whether chats become plain text, since the model has no template and the job cannot give it one."""
        can_set_template = self.framework.can_set_template(self.sample.kind)
        return self.sample.is_chat and not can_set_template and self.text.chat.new_template is not None

    @cached_property
    def _splits_off_the_answer(self) -> bool:
        """Whether chats become prompts with completions, which is then the only way to score the answers alone."""
        if self.sample.kind is not Kind.CHATS:
            return False
        as_chats = JobData(self.sample.source.place, Kind.CHATS, is_chat=True, columns=["messages"])
        if self.framework.for_answers_only(as_chats, self.chat or ChatFormat()) is not None:
            return False
        roles = ([message["role"] for message in sampled.example.messages] for sampled in self.sample.rows)
        return all(each.index("assistant") == len(each) - 1 for each in roles)

    def _as_trained(self, example: Example) -> Example:
        if self.is_written_out:
            return self.text.as_plain_text(example)
        if self._splits_off_the_answer:
            return replace(example, kind=Kind.COMPLETIONS, prompt=example.messages[:-1], answer=example.messages[-1:])
        return example

    def _row_of(self, example: Example) -> Row | None:
        """None for a row that is left out."""
        if example.kind is Kind.TEXT and not str(example.answer).strip():
            return None
        return self.framework.row_of(self._as_trained(example))

    @cached_property
    def has_the_frameworks_columns(self) -> bool:
        """Whether the rows are as the framework wants them."""
        pairs = zip(self._wanted_rows, self.sample.rows, strict=False)
        return all(wanted and wanted.items() <= sampled.row.items() for wanted, sampled in pairs)

    @property
    def needs_copy(self) -> bool:
        """Whether the framework cannot read the data where it is."""
        source = self.sample.source
        can_be_named = source.can_be_named_in_a_job and self.framework.can_read(source.place.split)
        return not (self.has_the_frameworks_columns and can_be_named)

    def lines_of_the_copy(self) -> Iterator[str]:
        """Yield all of the data as JSON Lines that the framework reads."""
        source = self.sample.source
        expected_bytes = (self.sample.n_rows or 0) * fmean(len(str(row)) for row in self._wanted_rows)
        written = 0
        for number, (_, example) in enumerate(examples_in(source)):
            if max(expected_bytes, written) > MAX_COPY_BYTES:
                raise FreezeError(
                    f"{self.framework.name} cannot read {source.place.path} as it is, and a copy would pass the limit "
                    f"of {size(MAX_COPY_BYTES)}. Save it as JSON Lines with the columns {', '.join(self._columns)}."
                )
            row = self.sample.apply(self._row_of, self.sample.rows[0]._replace(number=number, example=example))
            if row:
                line = json.dumps(row, ensure_ascii=False, default=str) + "\n"
                written += len(line)
                yield line

    @property
    def _columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self._wanted_rows for column in row or ()))

    def for_job(self, seq_len: int, copy: str | None) -> JobData:
        """Describe the data, or the copy of it that will be at this path."""
        source, first = self.sample.source, self._as_trained(self.sample.rows[0].example)
        columns = self._columns
        if not columns:
            raise FreezeError(f"{source.place.path} has only empty texts.")
        return JobData(
            place=DataPlace(copy) if copy else source.place,
            kind=first.kind,
            is_chat=first.is_chat,
            builder="json" if copy else source.builder,
            columns=columns,
            has_other_columns=not copy and any(sampled.row.keys() - columns for sampled in self.sample.rows),
            held_out=_share_to_hold_out(self.lengths, seq_len),
            has_long_texts=self.lengths.is_packed(seq_len),
        )


def _share_to_hold_out(lengths: DataLengths, seq_len: int) -> float:
    """Nothing of very little data, and never so much that an evaluation takes long."""
    if lengths.n_rows is None:
        return _HELD_OUT_OF_UNKNOWN
    samples: float = lengths.n_rows
    if lengths.is_text:  # LLaMA-Factory joins texts, and refuses a split that does not fill a sequence
        samples *= fmean(lengths.tokens) / seq_len / 2
    if min(samples, lengths.n_rows) * _HELD_OUT_SHARE < 1:
        return 0
    return float(f"{min(_HELD_OUT_SHARE, max(_MOST_HELD_OUT / samples, 1 / lengths.n_rows)):.2g}")
