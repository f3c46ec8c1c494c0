"""Changing keys in the text of a job's file, which keeps its order and its comments and gets each change marked."""

import io
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import yaml
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from ..findings import FreezeError
from ..text import cause, printable
from .frameworks import Keys

MARK = "hf-freeze"
_DOCUMENT_START = re.compile(r"( *(#.*)?\n)*---( +#.*| *)\n")


def edited_yaml(text: str, changes: Keys, remarks: Mapping[str, str]) -> str:
    """Return YAML text with these top-level keys set, or commented out if None. `remarks` go in the keys' comments."""
    start = _DOCUMENT_START.match(text)
    if start:  # ruamel drops the comments before it
        return start[0] + edited_yaml(text[start.end() :], changes, remarks)
    try:
        old = _round_trip().load(text) or CommentedMap()
        # A list or a block owns the comments that follow it, which would be lost with it.
        going = [key for key in changes if key in old and (changes[key] is None or isinstance(old[key], (list, dict)))]
        remaining = _commented_out(text, old, going)
        data = _round_trip().load(remaining)
        heading = "" if data else remaining  # ruamel drops the comments of a file that has nothing else
        data = data or CommentedMap()
        for key, value in changes.items():
            if value is not None:
                _set(data, key, value, remarks.get(key), marks_additions=bool(old))
        edited = heading + _dumped(data, like=text)
        _check_same_meaning(text, changes, edited)
    except (YAMLError, yaml.YAMLError) as error:
        raise FreezeError(f"The job's YAML cannot be edited ({cause(error)}). See `hf-freeze lint`.") from error
    return edited


def edited_json(data: Keys, changes: Keys) -> str:
    """Return the JSON text of a job with these keys set, or left out if None."""
    return json.dumps(_applied(data, changes), indent=2, ensure_ascii=False, default=str) + "\n"


def as_yaml(data: Keys) -> str:
    """Return the YAML text of a job that was read from JSON."""
    return _dumped(_for_ruamel(dict(data)), like="")


def _applied(data: Keys, changes: Keys) -> dict[str, Any]:
    return {key: value for key, value in {**data, **changes}.items() if key not in changes or value is not None}


def _round_trip() -> YAML:
    """A reader and writer that keeps quotes, and writes values as the frameworks' PyYAML reads them."""
    library = YAML()
    library.preserve_quotes = True
    library.width = 2**20
    library.representer.add_representer(_Float, _represent_float)
    return library


class _Float(float):
    """A float that is written with a point, since PyYAML takes 2e-05 for text."""


def _represent_float(representer: Any, value: _Float) -> Any:
    return representer.represent_scalar("tag:yaml.org,2002:float", yaml.safe_dump(float(value)).partition("\n")[0])


def _for_ruamel(value: Any) -> Any:
    """Return a value in types that ruamel, which follows YAML 1.2, writes so that a reader of 1.1 gets it back."""
    if isinstance(value, dict):
        return {key: _for_ruamel(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_ruamel(item) for item in value]
    if isinstance(value, float):
        return _Float(value)
    if isinstance(value, str) and yaml.safe_dump(value).startswith("'"):  # such as "no"
        return DoubleQuotedScalarString(value)
    return value


def _commented_out(text: str, data: CommentedMap, keys: Collection[str]) -> str:
    """Turn the lines of these top-level keys into comments."""
    lines = text.split("\n")
    starts = {key: place[0] for key, place in (data.lc.data or {}).items()}
    for key in keys:
        if key not in starts:
            continue  # `<<:` brought it in
        end = min((start for start in starts.values() if start > starts[key]), default=len(lines))
        for index in range(starts[key], end):
            if lines[index].strip() and not lines[index].startswith(("#", "<<", "...")):
                lines[index] = f"# {MARK} took out: {lines[index]}"
    return "\n".join(lines)


def _set(data: CommentedMap, key: str, value: object, remark: str | None, marks_additions: bool) -> None:
    """Set a key, and mark it: above it if it was there already, where a comment of the user's may follow it."""
    notes = [remark] if remark else []
    if key in data:
        notes.insert(0, f"was {printable(json.dumps(data[key], default=str, ensure_ascii=False))}")
        data[key] = _for_ruamel(value)
        data.yaml_set_comment_before_after_key(key, before=f"{MARK}: {'; '.join(notes)}")
        return
    data[key] = _for_ruamel(value)
    if marks_additions:
        notes.insert(0, "added")
    if notes and isinstance(value, (list, dict)):
        data.yaml_set_comment_before_after_key(key, before=f"{MARK}: {'; '.join(notes)}")
    elif notes:
        data.yaml_add_eol_comment(f"{MARK}: {'; '.join(notes)}", key, column=0)


def _dumped(data: Any, like: str) -> str:
    """Write YAML, with lists indented as they are in the text `like`."""
    library = _round_trip()
    if "\n- " not in like:
        library.indent(mapping=2, sequence=4, offset=2)
    stream = io.StringIO()
    library.dump(data, stream)
    return stream.getvalue()


def _check_same_meaning(original: str, changes: Keys, edited: str) -> None:
    """Raise unless the frameworks' reader gets from the edited text just the original with the changes."""
    if yaml.safe_load(edited) != _applied(yaml.safe_load(original) or {}, changes):
        raise FreezeError(
            "The job's YAML cannot be edited without changing what else it says. Write out its anchors and `<<:` "
            "keys, with one top-level key on each line."
        )
