"""A bounded sample of the user's data."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ...config.job_data import DataPlace, Example, Kind, Row
from ...findings import FreezeError
from .examples import examples_in
from .row_source import RowSource

MOST_ROWS_READ = 20_000
_MOST_CHARACTERS_READ = 32_000_000
_Result = TypeVar("_Result")


class SampledRow(NamedTuple):
    number: int  # counted from 0
    row: Row
    example: Example


@dataclass(frozen=True)
class DataSample:
    """The first rows of some data, in a random order that is always the same."""

    source: RowSource
    rows: list[SampledRow]
    n_rows: int | None  # in all the data, if that can be told
    is_whole: bool

    @property
    def kind(self) -> Kind:
        return self.rows[0].example.kind

    @property
    def is_chat(self) -> bool:
        return self.rows[0].example.is_chat

    def apply(self, function: Callable[[Example], _Result], sampled: SampledRow) -> _Result:
        """Call a function with a row's example. An error of ours gets the row's place."""
        try:
            return function(sampled.example)
        except FreezeError as error:
            raise FreezeError(f"{self.source.where(sampled.number)}: {error}") from error


def read_sample(place: DataPlace) -> DataSample:
    """Read the start of the data, or all of it if it is small."""
    source = RowSource(place)
    rows: list[SampledRow] = []
    characters, is_whole = 0, True
    for number, (row, example) in enumerate(examples_in(source)):
        if number == MOST_ROWS_READ or characters > _MOST_CHARACTERS_READ:
            is_whole = False
            break
        rows.append(SampledRow(number, row, example))
        characters += len(str(row))
    n_rows = len(rows) if is_whole else source.estimated_rows([sampled.row for sampled in rows])
    random.Random(0).shuffle(rows)
    return DataSample(source, rows, n_rows, is_whole)
