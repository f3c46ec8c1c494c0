"""Reads our freeze_* keys from a command's job files. A framework would refuse them, so it gets copies without."""

import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import cast

from ..config.dialect import Dialect
from ..config.files import MAX_BYTES, read_config, read_text
from ..config.flags import FLAGS, misspelt_flag
from ..config.frameworks import framework_of
from ..config.jobs import SUFFIXES, UNPREFIXED, are_keys_of_a_job, freeze_keys, keys_without_effect
from ..config.trainer_arguments import split_flags
from ..findings import Finding, FreezeError, tell
from .request_files import Request

# A key of YAML or JSON: a whole word, perhaps a closing quote, and a colon.
_KEY = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*:""")
# The flag or the key, and the start of a value that is not null.
_DEVICE_MAP = re.compile(r"""device[_-]map["']?[ :=]+(?!null|None|~)[^\s:=]""")
# A line that has only a YAML comment.
_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#.*")
# The start of a data set in JSON: a list, or one object on each line.
_JSON_ROWS = re.compile(r"\s*\[|\{.*\}\n\{")
# A "--flag" or a "key=" whose name suggests that its value is a data set, such as --train_file.
_DATA_FLAG = re.compile(r"(?=--|.*=$).*(data|train|valid|eval|test)")


def take_job_keys(
    words: Sequence[str], request: Request, own_names: Collection[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """Return our keys in the command's job files as flags, and the command with those files replaced by copies.

    `own_names` occur in the user's script, so a key among them is not taken for a misspelling of ours.
    """
    flags: dict[str, list[str]] = {}
    command = list(words)
    for index, word in enumerate(words):
        prefix, path = _split_off_path(word)
        if not _is_readable_yaml_or_json(path):
            continue
        if path.stat().st_size > MAX_BYTES:
            flag = prefix or words[index - 1]
            if not _DATA_FLAG.match(flag):
                message = f"{path} is past the limit of {MAX_BYTES // 1024} KiB, so no freeze_* key in it is read."
                tell(Finding("not-checked", "note", message))
            continue
        # Any other file is not ours to judge: it may be data, or in a dialect that only its framework reads.
        if not _mentions_our_keys(path):
            continue

        job = read_config(path, skip_tags=True)
        # Such as a freeze_* key that is set twice: that message starts with the key.
        about_our_keys = [finding for finding in job.findings if finding.message.startswith("freeze")]
        tell(*keys_without_effect(job, own_names), *about_our_keys)
        job_flags = freeze_keys(job, own_names)
        if job_flags is None:
            continue
        flags |= job_flags
        if path.suffix.lower() == ".json":
            kept = {key: value for key, value in job.data.items() if not _is_our_key(key)}
            text = json.dumps(kept, indent=2)
        else:
            text = _yaml_without_our_keys(path)
        command[index] = prefix + str(request.add_copy(path.name, text))
    return flags, command


def names_device_map(words: Sequence[str]) -> bool:
    """Whether the command, or one of its job files, sets a device map to anything but null."""
    texts = [" ".join(words)]
    for word in words:
        _, path = _split_off_path(word)
        if _is_readable_yaml_or_json(path) and path.stat().st_size <= MAX_BYTES:
            texts.append(_COMMENT_LINE.sub("", path.read_text(errors="replace")))
    return any(map(_DEVICE_MAP.search, texts))


def dialect_of(words: Sequence[str]) -> Dialect:
    """Return the framework that a command starts, or else looks written for, and whether it has a job file."""
    job_keys: set[str] = set()
    for word in words:
        _, path = _split_off_path(word)
        keys = _keys_in_text(path) if _is_readable_yaml_or_json(path) else set()
        if are_keys_of_a_job(keys):
            job_keys |= keys
    # As in `trl`, `llamafactory-cli` and `python -m axolotl.cli.train`.
    programs = {re.split(r"[.-]", Path(word).name)[0] for word in words if not word.endswith((".py", *SUFFIXES))}
    flags = dict.fromkeys(job_keys, list[str]()) | dict(split_flags(words))
    return Dialect(framework_of(flags, programs), has_job_file=bool(job_keys))


def _split_off_path(word: str) -> tuple[str, Path]:
    """Split "--config=job.yaml" into "--config=" and the path. A word that is only a path has the prefix ""."""
    if "=" not in word or os.path.isfile(word):  # a file's name may have "=" in it
        return "", Path(word)
    key, _, value = word.partition("=")
    return f"{key}=", Path(value)


def _is_readable_yaml_or_json(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and os.path.isfile(path) and os.access(path, os.R_OK)


def _is_our_key(key: object) -> bool:
    """Whether a job's key is the name of a --freeze flag, spelt with "_" or "-"."""
    return str(key).replace("-", "_") in FLAGS


def _mentions_our_keys(path: Path) -> bool:
    """Whether the file's text has one of our keys, or a near miss of one."""
    return any(_is_our_key(key) or key in UNPREFIXED or misspelt_flag(key) for key in _keys_in_text(path))


def _keys_in_text(path: Path) -> set[str]:
    """The words that look like keys, at any depth. The file is not parsed, and a data set has none."""
    try:
        text = read_text(path, "latin-1")  # our keys are ASCII, whatever the rest is
    except FreezeError:
        return set()
    if path.suffix.lower() == ".json" and _JSON_ROWS.match(text):
        return set()
    return set(_KEY.findall(_COMMENT_LINE.sub("", text)))


def _yaml_without_our_keys(path: Path) -> str:
    """The text of a YAML file, with our keys left out.

    It edits the parser's nodes, so that each value is written as it was: loaders disagree on 2e-5 and on "no".
    """
    import yaml

    try:
        root = cast(yaml.MappingNode, yaml.compose(read_text(path), yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise FreezeError(f"{path} is not valid YAML: {error}") from error
    yaml.SafeLoader("").flatten_mapping(root)  # brings in the keys that `<<:` names, before the file's own
    entries = {}
    for key, value in root.value:
        if not _is_our_key(key.value):
            entries[key.tag, str(key.value)] = (key, value)  # of two equal keys, the later wins
    root.value = list(entries.values())
    return str(yaml.serialize(root))
