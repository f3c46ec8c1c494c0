"""The export's chat template: the base's files, unless the run had another, which then goes where the base had its."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ...checkpoints.files.loader_files import TEMPLATES, TOKENIZER_CONFIG
from ...checkpoints.files.stored_tensors import json_in
from ...config.frameworks import swift
from ...config.plain_template import plain_template
from ...data.files.text_format import adds_bos, load_tokenizer
from ...findings import Finding
from .small_files import copy_files, edit_json, first_with, present

Templates = dict[str, str]  # by name
_KEY = "chat_template"
_SWIFTS_ARGUMENTS = "args.json"
_DEFAULT_FILE, _PROCESSORS_FILE, _NAMED_FILES = TEMPLATES


def write_templates(
    target: Path, homes: Sequence[Path], base: Path | None, ignored: Collection[Path]
) -> Iterator[Finding]:
    """Write the templates beside a tokenizer that is in `target` already. `homes` are the run's folders."""
    of_base = _templates_in(base) if base else []
    trained = next((templates for home in homes for templates in _templates_in(home, ignored)), None)
    if base and of_base and (trained is None or trained in of_base):
        copy_files(base, TEMPLATES, target)
        if not _templates_in(target):  # the run had a tokenizer of its own
            _put_in_config(target, of_base[0])
        if trained is None and first_with(homes, [TOKENIZER_CONFIG]):
            yield Finding("lost-template", "note", "The saved tokenizer has no chat template, so it got the base's.")
    elif trained:
        is_in_config = bool(json_in(target, TOKENIZER_CONFIG).get(_KEY))
        if is_in_config:
            _put_in_config(target, trained)
        if not is_in_config or (base and present(base, TEMPLATES)):
            _put_in_files(target, trained)


def add_swifts_template(target: Path, homes: Sequence[Path], trust_remote_code: bool) -> Iterator[Finding]:
    """ms-swift saves no template. Give a model that it tuned with its plain one, and that has none, an equal one."""
    arguments = next(filter(None, (json_in(home, _SWIFTS_ARGUMENTS) for home in homes)), {})
    is_plain = (arguments.get("template"), arguments.get("system")) == (swift.PLAIN_TEMPLATE, "")
    if not (is_plain and arguments.get("use_chat_template")) or _templates_in(target):
        return
    starts_with_bos = adds_bos(load_tokenizer(str(target), trust_remote_code))
    _put_in_files(target, {"default": plain_template(starts_with_bos, ends_each_answer=False)})
    yield Finding("lost-template", "note", "ms-swift saved no chat template, so the export got the one that it used.")


def has_same_templates(folder: Path, base: Path | None) -> bool:
    return base is not None and _templates_in(folder) == _templates_in(base)


def _templates_in(folder: Path, ignored: Collection[Path] = ()) -> list[Templates]:
    """Return each set of templates that a folder has, first the one that a loader prefers."""
    files = [path for path in present(folder, [_DEFAULT_FILE, _NAMED_FILES]) if path not in ignored]
    sets = [{"default" if path.parent == folder else path.stem: _text_of(path) for path in files}]
    for name in (TOKENIZER_CONFIG, _PROCESSORS_FILE):
        if folder / name in ignored:
            continue
        value = json_in(folder, name).get(_KEY)
        if isinstance(value, str):
            sets.append({"default": value})
        elif isinstance(value, list):
            sets.append({str(item.get("name")): item.get("template", "") for item in value if isinstance(item, dict)})
    return [templates for templates in sets if any(templates.values())]


def _text_of(path: Path) -> str:
    return path.read_text("utf-8", "replace")


def _put_in_config(target: Path, templates: Templates) -> None:
    named = [{"name": name, "template": template} for name, template in templates.items()]
    edit_json(target / TOKENIZER_CONFIG, {_KEY: templates["default"] if templates.keys() == {"default"} else named})


def _put_in_files(target: Path, templates: Templates) -> None:
    for name, template in templates.items():
        path = target / (_DEFAULT_FILE if name == "default" else _NAMED_FILES.replace("*", Path(name).name))
        path.parent.mkdir(exist_ok=True)
        path.write_text(template, "utf-8")
