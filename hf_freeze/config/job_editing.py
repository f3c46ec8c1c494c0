"""Changing keys in the text of a job's file. Every other line stays as it is, and each change is marked."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from ..findings import FreezeError
from ..text import cause, printable
from .frameworks import Keys

MARK = "hf-freeze"
_DOCUMENT_END = re.compile(r"(?m)^\.\.\.(?=\s|$)")
_CANNOT_EDIT = "The job's YAML cannot be edited"


class _Entry(NamedTuple):
    """Where a top-level key and its value stand in the text."""

    lines: range
    columns: slice | None  # of the value, if it is a scalar of its own on the key's line
    anchor: str | None  # by which other entries may use the value


def edited_yaml(text: str, changes: Keys, remarks: Mapping[str, str]) -> str:
    """Return YAML text with these top-level keys set, or commented out if None. `remarks` go in the keys' comments."""
    try:
        old = yaml.safe_load(text) or {}
        text = _without_anchors_of(changes, _in_block_style(text), old)
        lines, entries = text.splitlines(keepends=True), _entries(text)
        added = []
        for key, value in changes.items():
            notes = [remarks[key]] if key in remarks else []
            if key in entries:
                _replace(lines, entries[key], key, value, [f"was {_quoted(old[key])}", *notes])
            elif value is not None:
                added.append(_new_entry(key, value, ["added", *notes] if old else notes))
        kept = _DOCUMENT_END.sub("", "".join(lines))
        edited = kept + ("\n" if kept and not kept.endswith("\n") else "") + "".join(added)
        has_same_meaning = yaml.safe_load(edited) == _applied(old, changes)
    except yaml.YAMLError as error:
        raise FreezeError(f"{_CANNOT_EDIT} ({cause(error)}). See `hf-freeze lint`.") from error
    if not has_same_meaning:
        raise FreezeError(
            f"{_CANNOT_EDIT} without changing what else it says. Write out its anchors and `<<:` keys, with one "
            "top-level key on each line."
        )
    return edited


def edited_json(data: Keys, changes: Keys) -> str:
    """Return the JSON text of a job with these keys set, or left out if None."""
    return json.dumps(_applied(data, changes), indent=2, ensure_ascii=False, default=str) + "\n"


def as_yaml(data: Keys) -> str:
    """Return the YAML text of these keys."""
    return yaml.safe_dump(dict(data), sort_keys=False, allow_unicode=True, width=2**20)


def _applied(data: Keys, changes: Keys) -> dict[str, Any]:
    return {key: value for key, value in {**data, **changes}.items() if key not in changes or value is not None}


def _in_block_style(text: str) -> str:
    """Give a job that is one pair of braces a line for each key. Its old lines stay, as comments."""
    root = yaml.compose(text, yaml.SafeLoader)
    if not (isinstance(root, yaml.MappingNode) and root.flow_style):
        return text
    return "".join(map(_as_comment, text.splitlines())) + as_yaml(yaml.safe_load(text))


def _without_anchors_of(changes: Keys, text: str, old: Keys) -> str:
    """Write out the value of each changed key wherever an alias stands for it, so that those places keep it."""
    values = {entry.anchor: old[key] for key, entry in _entries(text).items() if key in changes and entry.anchor}
    aliases = [token for token in yaml.scan(text, yaml.SafeLoader) if isinstance(token, yaml.AliasToken)]
    for alias in reversed(aliases):
        if alias.value in values:
            in_brackets = yaml.safe_dump([values[alias.value]], default_flow_style=True, width=2**20).strip()
            text = text[: alias.start_mark.index] + in_brackets[1:-1] + text[alias.end_mark.index :]
    return text


def _entries(text: str) -> dict[str, _Entry]:
    """Find each top-level key."""
    root = yaml.compose(text, yaml.SafeLoader)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    ends = [key.start_mark.line for key, _ in pairs[1:]] + [len(text.splitlines())]
    entries = {}
    for (key, value), end in zip(pairs, ends, strict=False):
        if key.value in entries:
            raise FreezeError(f"{_CANNOT_EDIT}, as {key.value} is set twice. Delete one.")
        start, stop = value.start_mark, value.end_mark
        is_alias = start.index < key.end_mark.index  # whose marks are those of the value that it stands for
        anchor = None if is_alias else re.match(r"&([\w-]+)", text[start.index : stop.index])
        is_scalar_on_line = isinstance(value, yaml.ScalarNode) and stop.line == key.start_mark.line
        can_be_replaced = is_scalar_on_line and not is_alias and stop.index > start.index
        columns = slice(start.column, stop.column) if can_be_replaced else None
        entries[key.value] = _Entry(range(key.start_mark.line, end), columns, anchor[1] if anchor else None)
    return entries


def _replace(lines: list[str], entry: _Entry, key: str, value: object, notes: list[str]) -> None:
    """Change an entry. Each item of `lines` stands for one line of the old text, and may become several."""
    first = entry.lines.start
    note = _note(notes)
    written = "" if value is None else as_yaml({key: value})
    if entry.columns and written.count("\n") == 1:  # so a comment may follow it, as before
        line, new_value = lines[first], written.partition(": ")[2].rstrip("\n")
        lines[first] = f"{note}\n{line[: entry.columns.start]}{new_value}{line[entry.columns.stop :]}"
        return
    for index in entry.lines:
        if lines[index].strip() and not lines[index].startswith(("#", "...")):
            lines[index] = _as_comment(lines[index])
    if written:
        lines[first] = f"{note}\n{written}{lines[first]}"


def _as_comment(line: str) -> str:
    return f"# {MARK} took out: {line.rstrip()}\n"


def _new_entry(key: str, value: object, notes: list[str]) -> str:
    written = as_yaml({key: value})
    if not notes:
        return written
    if written.count("\n") == 1:
        return f"{written.rstrip()} {_note(notes)}\n"
    return f"{_note(notes)}\n{written}"


def _note(notes: list[str]) -> str:
    return printable(f"# {MARK}: {'; '.join(notes)}")


def _quoted(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)
