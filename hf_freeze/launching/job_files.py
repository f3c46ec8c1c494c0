"""Our keys in the job files that a command names. A framework would refuse them, so it gets a copy without."""

import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..config.files import MAX_BYTES, read_config, read_text
from ..config.flags import FLAGS, misspelt_flag
from ..config.jobs import SUFFIXES, UNPREFIXED, freeze_keys, keys_without_effect
from ..findings import Finding, FreezeError, tell
from .request import Request

_KEY = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*:""")
_TAKES_DATA = re.compile(r"(?=--|.*=$).*(data|train|valid|eval|test)")


def take_job_keys(
    words: Sequence[str], request: Request, own_names: Collection[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """The keys as flags, and the command with its copies. `own_names` are the script's, and so no slips."""
    flags: dict[str, list[str]] = {}
    command = list(words)
    for index, word in enumerate(words):
        lead = word[: word.find("=") + 1] if not os.path.isfile(word) else ""
        path = Path(word.removeprefix(lead))
        if path.suffix.lower() not in SUFFIXES or not os.path.isfile(path) or not os.access(path, os.R_OK):
            continue
        if path.stat().st_size > MAX_BYTES:
            if not _TAKES_DATA.match(lead or words[index - 1]):
                message = f"{path} is past the limit of {MAX_BYTES // 1024} KiB, so no freeze_* key in it is read."
                tell(Finding("not-checked", "note", message))
        elif _mentions_ours(path):
            job = read_config(path, skip_tags=True)
            tell(
                *keys_without_effect(job, own_names),
                *(each for each in job.findings if each.message.startswith("freeze")),
            )
            if (found := freeze_keys(job, own_names)) is None:
                continue
            flags |= found
            kept = {key: value for key, value in job.data.items() if not _is_ours(key)}
            text = _yaml_without_ours(path) if path.suffix.lower() != ".json" else json.dumps(kept, indent=2)
            command[index] = lead + str(request.add_copy(path.name, text))
    return flags, command


def _is_ours(key: object) -> bool:
    return str(key).replace("-", "_") in FLAGS


def _mentions_ours(path: Path) -> bool:
    """Any other file is not ours to judge: it may be data, or in a dialect that only its framework reads."""
    try:
        text = read_text(path)[0]
    except FreezeError:
        return False
    is_one_object = path.suffix.lower() != ".json" or not re.match(r"\s*\[|\{.*\}\n\{", text)
    names = set(_KEY.findall(re.sub(r"(?m)^[ \t]*#.*", "", text)))
    return is_one_object and any(_is_ours(name) or name in UNPREFIXED or misspelt_flag(name) for name in names)


def _yaml_without_ours(path: Path) -> str:
    """From its nodes, so that each value is written as it was: loaders disagree on 2e-5 and on "no"."""
    import yaml

    try:
        root: Any = yaml.compose(read_text(path)[0], yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise FreezeError(f"{path} is not valid YAML: {error}") from error
    yaml.SafeLoader("").flatten_mapping(root)  # brings in the keys that `<<:` names, before the file's own
    last_of_each = {(key.tag, str(key.value)): (key, value) for key, value in root.value}
    root.value = [(key, value) for key, value in last_of_each.values() if not _is_ours(key.value)]
    return str(yaml.serialize(root))
