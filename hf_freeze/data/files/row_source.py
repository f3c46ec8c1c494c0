"""Reading the rows of a file, a folder or a Hub data set through the datasets library, one at a time."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ...config.job_data import DataPlace, Row
from ...findings import FreezeError
from ...text import cause, size, some

_BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_BUILDERS |= {".txt": "text", ".md": "text"}
_READ_BY_ALL_FRAMEWORKS = (".jsonl", ".json", ".parquet")  # they would take a CSV's "007" for a number
MAX_LIST_BYTES = 256 * 2**20  # a JSON list is read whole
_BYTES_SEARCHED = 64 * 2**20  # for a line's number, or for how long lines are
_BYTES_OF_A_HEADING = 100_000  # with the first row; less than the csv module takes in a field
_CHARACTERS_IN_A_TEXT = 2000  # the lines of a plain text are joined until they have so many
_HUB_SECONDS = 10


def place_named(name: str) -> DataPlace:
    """Read what follows --data: a path, or a Hub id with perhaps ":" and a subset."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return DataPlace(path)
    repository, _, subset = name.partition(":")
    return DataPlace(repository, subset or None)


class RowSource:
    """The rows of one split. An error names the file, and the line where there are lines."""

    def __init__(self, place: DataPlace) -> None:
        self.place, self._path = place, Path(place.path)
        self._suffix = self._path.suffix.lower()
        self.builder = None  # a folder and a Hub id have none
        if self._path.is_file():
            self.builder = self._builder_for_file()
        elif not self._path.is_dir():
            _check_on_hub(place.path)
        self._is_saved_to_disk = (self._path / "state.json").is_file() or (self._path / "dataset_dict.json").is_file()
        self._dataset: Any = None

    def _builder_for_file(self) -> str:
        if self._suffix not in _BUILDERS:
            raise FreezeError(f"{self._path} is of no format that is read. Those are {', '.join(_BUILDERS)}.")
        if self._is_json_list and self._path.stat().st_size > MAX_LIST_BYTES:
            raise FreezeError(
                f"{self._path} is one JSON list, and larger than the limit of {size(MAX_LIST_BYTES)} for those. Save "
                "it with one object on each line."
            )
        return _BUILDERS[self._suffix]

    @property
    def _is_json_list(self) -> bool:
        return _BUILDERS.get(self._suffix) == "json" and self._start(100).lstrip("\ufeff \t\r\n").startswith("[")

    @property
    def _has_a_row_on_each_line(self) -> bool:
        return self.builder == "json" and not self._is_json_list

    def _start(self, n_bytes: int) -> str:
        """The start of the file. A byte that is not UTF-8 is kept as a lone surrogate."""
        try:
            with self._path.open("rb") as file:
                return file.read(n_bytes).decode("utf-8", "surrogateescape")
        except OSError as error:
            raise FreezeError(f"Cannot read {self._path} ({cause(error)}).") from error

    @property
    def can_be_named_in_a_job(self) -> bool:
        """Whether every framework gets these same rows from the place."""
        if self.builder:
            has_pattern = any(sign in self.place.path for sign in "*?[#,:")  # which they would interpret
            is_plain = not has_pattern and not self._start(3).startswith("\ufeff")
            return is_plain and self._path.suffix in _READ_BY_ALL_FRAMEWORKS
        return not self._is_saved_to_disk

    def __iter__(self) -> Iterator[Row]:
        try:
            self._dataset = self._open()
            yield from _joined_lines(self._dataset) if self.builder == "text" else self._dataset
        except FreezeError:
            raise
        except Exception as error:
            raise self._unreadable(error) from error

    def _open(self) -> Any:
        import glob

        import datasets

        datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # we say what is wrong, and where
        if self.builder:
            files = glob.escape(str(self._path))
            splits = datasets.load_dataset(self.builder, data_files=files, streaming=True, **self._reader_settings())
        elif self._is_saved_to_disk:
            splits = datasets.load_from_disk(str(self._path))
        else:
            splits = datasets.load_dataset(self.place.path, self.place.subset, streaming=True)
        if not isinstance(splits, dict):
            return splits
        for_training = sorted(name for name in splits if name.startswith("train"))
        split = self.place.split or next(iter(for_training or splits))
        if self._path.is_dir() and not self._is_saved_to_disk:
            self._check_folder(splits, has_split=bool(for_training or self.place.split))
        if split not in splits:
            raise FreezeError(f"{self.place.path} has no split {split!r}, only {some(splits, 6)}.")
        self.place = DataPlace(self.place.path, self.place.subset, None if split == "train" else split)
        return splits[split]

    def _check_folder(self, splits: dict[str, Any], has_split: bool) -> None:
        """The library picks a folder's files by their names, and reads them without our settings."""
        if not has_split:
            raise FreezeError(f"Of {self._path}, only the files for {some(splits)} would be read. Name the one file.")
        if any(split.info.builder_name in ("csv", "text") for split in splits.values()):
            raise FreezeError(f"A folder is read only if it has JSON or Parquet files. Name one file of {self._path}.")

    def _reader_settings(self) -> dict[str, Any]:
        if self.builder == "text":
            return {"encoding": "utf-8-sig", "keep_linebreaks": True}
        if self.builder == "csv":
            return self._csv_settings()
        return {}

    def _csv_settings(self) -> dict[str, Any]:
        """Have every field read as the text that it is. pandas would take a row's surplus field for an index."""
        import datasets

        start = self._start(_BYTES_OF_A_HEADING).removeprefix("\ufeff")
        separator = max(",;\t", key=start.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(start, newline=""), delimiter=separator)
        rows = filter(None, reader)
        names = [name or f"column {place}" for place, name in enumerate(next(rows), 1)]
        if len(next(rows, ())) > len(names):
            message = "this row has more fields than the heading. Put quotes around a text that has a separator."
            raise FreezeError(f"{self._path}:{reader.line_num}: {message}")
        as_text = datasets.Features({name: datasets.Value("string") for name in names})
        return {"sep": separator, "header": 0, "names": names, "na_filter": False, "features": as_text}

    def estimated_rows(self, first_rows: list[Row]) -> int | None:
        """Estimate how many rows there are, from the first ones. None if nothing shows it."""
        if self.builder is None:
            with suppress(LookupError, TypeError):
                return int(self._dataset.info.splits[self.place.split or "train"].num_examples) or None
            return None
        if self.builder == "parquet":
            from pyarrow import parquet

            return int(parquet.read_metadata(self._path).num_rows)
        n_bytes = self._path.stat().st_size
        if self._has_a_row_on_each_line:
            lines = sum(1 for _ in self._filled_lines())
            return round(lines * max(1, n_bytes / _BYTES_SEARCHED))
        bytes_so_far = sum(len(json.dumps(row, default=str, ensure_ascii=False).encode()) for row in first_rows)
        return round(len(first_rows) * n_bytes / bytes_so_far)

    def _filled_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the text of each line that is not blank, as far as lines are searched."""
        lines = self._start(_BYTES_SEARCHED).removeprefix("\ufeff").split("\n")
        if self._path.stat().st_size > _BYTES_SEARCHED:
            lines.pop()  # it is cut off
        return ((number, line) for number, line in enumerate(lines, 1) if line.strip())

    def where(self, index: int) -> str:
        """Name the place of a row, counted from 0."""
        if self._has_a_row_on_each_line:
            for number, _ in islice(self._filled_lines(), index, None):
                return f"{self._path}:{number}"
        return f"{self.place.path}, row {index + 1}"

    def _unreadable(self, error: Exception) -> FreezeError:
        """Explain a failure of the library, whose own message counts from the start of some block."""
        lines = self._filled_lines() if self.builder in ("json", "csv", "text") else iter(())
        for number, line in lines:
            if problem := _problem_in(line, is_json=self._has_a_row_on_each_line):
                return FreezeError(f"{self._path}:{number}: {problem}")
        if self.builder == "json" and self._is_json_list:
            try:
                json.loads(self._path.read_bytes())
            except json.JSONDecodeError as broken:
                return FreezeError(f"{self._path}:{broken.lineno}: this is not JSON ({broken.msg}).")
            except (ValueError, RecursionError):
                pass
        if self.builder and not self._start(100).strip("\ufeff \t\r\n"):
            return FreezeError(f"{self._path} is empty.")
        fix = "" if self._path.exists() else " If it has subsets, name one as ID:SUBSET."
        return FreezeError(f"Cannot read {self.place.path} ({cause(error)}).{fix}")


def _problem_in(line: str, is_json: bool) -> str | None:
    try:
        line.encode()
        if is_json and not isinstance(json.loads(line), dict):
            return "each line has to be one JSON object, in braces."
    except UnicodeError:
        return "this line is not UTF-8. Save the file as UTF-8."
    except (ValueError, RecursionError) as error:
        return f"this line is not JSON ({getattr(error, 'msg', 'it is nested too deeply')}). Mend it or delete it."
    return None


def _joined_lines(rows: Iterable[Row]) -> Iterator[Row]:
    text = ""
    for row in rows:
        text += row["text"]
        if len(text) >= _CHARACTERS_IN_A_TEXT:
            yield from [{"text": text}] if text.strip() else ()
            text = ""
    if text.strip():
        yield {"text": text}


def _check_on_hub(name: str) -> None:
    """Raise unless the Hub has this data set. The library itself would try for a minute before it says so."""
    import huggingface_hub

    if name.count("/") != 1 or Path(name).suffix.lower() in _BUILDERS:
        raise FreezeError(f"There is no file {name}. Check the path; an id on the Hub has the form owner/name.")
    try:
        huggingface_hub.dataset_info(name, timeout=_HUB_SECONDS)
    except Exception as error:
        raise FreezeError(
            f"{name} is no file here, and could not be had from the Hub ({cause(error)}). Check the spelling and the "
            "connection; a private data set needs `hf auth login`."
        ) from error
