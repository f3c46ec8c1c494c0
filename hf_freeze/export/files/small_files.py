"""Copying and editing the small files beside the weights. Each is known by its name, or named by a config."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...checkpoints.files.loader_files import NAMING_CODE, own_code
from ...checkpoints.files.stored_tensors import json_in

# Older releases of transformers wrote where a tokenizer or a processor was loaded from.
_PLACE_KEY = re.compile(r"_?name_or_path|\w+_file")
_READ_BY_CODE = ("*.tiktoken", "*.model")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def edit_json(path: Path, changes: Mapping[str, Any]) -> None:
    """Set some keys of a JSON file. With no changes it keeps its bytes."""
    if changes:
        write_json(path, {**json_in(path.parent, path.name), **changes})


def write_or_copy(path: Path, content: Mapping[str, Any], original: Path) -> None:
    """Write a JSON file. If that is what the folder `original` has under its name, it gets those very bytes."""
    if json_in(original, path.name) == content and (original / path.name).exists():
        shutil.copyfile(original / path.name, path)
    else:
        write_json(path, content)


def present(folder: Path, names: Iterable[str]) -> list[Path]:
    """Return the files of a folder that have these names, or match these patterns."""
    return sorted({path for name in names for path in folder.glob(name) if path.is_file()})


def first_with(folders: Iterable[Path], names: Sequence[str]) -> Path | None:
    """Return the first of the folders that has any of these files."""
    return next((folder for folder in folders if present(folder, names)), None)


def copy_files(folder: Path | None, names: Iterable[str], target: Path) -> None:
    """Copy those of these files that a folder has."""
    for path in present(folder, names) if folder else ():
        copy = target / path.relative_to(folder or "")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def remove_local_paths(target: Path, names: Iterable[str]) -> None:
    """Take out of these JSON files the settings that say where something was loaded from."""
    for path in present(target, names):
        settings = json_in(target, path.name)
        kept = {key: value for key, value in settings.items() if not _is_a_place(key, value)}
        if kept != settings:
            write_json(path, kept)


def _is_a_place(key: str, value: object) -> bool:
    return isinstance(value, str) and bool(_PLACE_KEY.fullmatch(key)) and bool(re.search(r"[/\\]", value))


def copy_own_code(target: Path, folders: Sequence[Path]) -> None:
    """Copy the code that the export's configs name, with what it imports, each from the first folder that has it."""
    from transformers.dynamic_module_utils import get_relative_import_files

    for module in {module for name in NAMING_CODE for module in own_code(json_in(target, name))}:
        home = first_with(folders, [module])
        if home is None:
            continue  # the verification says so
        files = [home / module]
        with suppress(FileNotFoundError):  # it is not loadable from here either
            files += map(Path, get_relative_import_files(str(home / module)))
        code = "".join(file.read_text("utf-8", "replace") for file in files)
        files += [path for path in present(home, _READ_BY_CODE) if path.name in code]
        copy_files(home, [str(file.relative_to(home)) for file in files if file.is_relative_to(home)], target)
