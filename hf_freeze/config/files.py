"""Reading a JSON or YAML config as people save and paste it, and recording the line of every key."""

import json
import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..findings import Finding, FreezeError
from ..text import cause

if TYPE_CHECKING:
    from yaml import Node

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_YAML_ITEMS = 20_000
_WHAT_TO_GIVE = "Give a job's YAML or JSON, a DeepSpeed JSON or an accelerate YAML."

# One token of JSON that may have comments, single quotes and bare words. Commas and spaces are skipped.
_JSON_TOKEN = re.compile(
    r"""
      "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*'   # a string
    | (?:\#|//)[^\n]*                             # a comment to the end of the line
    | /\*(?s:.*?)(?:\*/|\Z)                       # a block comment, closed or not
    | [{}\[\]:]                                   # a bracket or a colon
    | [^\s{}\[\]:,"']+                            # a number or a bare word
    | ["'][^\n]*                                  # a string that is never closed
    """,
    re.VERBOSE,
)
_BYTE_ORDER_MARK = "\ufeff"
_COMMENT_STARTS = ("#", "//", "/*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null", "TRUE": "true", "FALSE": "false"}
_PYTHON_ASSIGNMENT = re.compile(r"(?m)^[ \t]*\w{1,80}[ \t]*=[ \t]*(?=\{)")  # `ds_config = ` before a brace
_TAB_INDENT = re.compile(r"(?m)^ *\t")
_EXPONENT_NUMBER = re.compile(r"^\d+\.?\d*[eE][-+]?\d+$")  # such as 2e-5
_MERGE_TAG = "tag:yaml.org,2002:merge"  # of the key `<<`


@dataclass
class ConfigFile:
    """A config's contents, where each key stands, and what is wrong with its syntax."""

    name: str  # empty for a config that was given as a dict or as text
    data: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)  # by dotted key
    findings: list[Finding] = field(default_factory=list)

    def record_key(self, key: str, line: int, if_duplicate: str) -> None:
        """Record a key's line. If it was set before, add a warning that ends with `if_duplicate`."""
        if key in self.lines:
            message = f"{key} is set twice, first on line {self.lines[key]}. {if_duplicate}"
            self.findings.append(Finding("duplicate-key", "warning", message, "Delete one.", self.name, line))
        self.lines[key] = line

    def place_of(self, key: str) -> tuple[str | None, int | None]:
        """Return the file's name and the key's line, each None if unknown."""
        return self.name or None, self.lines.get(key)

    def add_syntax_error(self, problem: str, fix: str, line: int = 1) -> None:
        """Add a finding for something that we can read, but Trainer and accelerate cannot."""
        message = f"Trainer and accelerate would refuse this file: {problem}."
        self.findings.append(Finding("syntax", "error", message, fix, self.name, line))


def read_config(path: Path, skip_tags: bool = False) -> ConfigFile:
    """Read a JSON or YAML file leniently. What a strict parser would refuse becomes a finding.

    With `skip_tags`, a tagged YAML value, which only its framework can build, reads as None.
    """
    config = ConfigFile(str(path))
    text = read_text(path, "utf-8")  # with any byte-order mark, which Trainer refuses in JSON
    data = _parse_yaml(text, config, skip_tags) if _is_yaml(path, text) else _parse_json(text, config)
    if not isinstance(data, dict) or not data:
        raise FreezeError(f"{path} is not a config: it holds no settings. {_WHAT_TO_GIVE}")
    config.data = data
    return config


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    """Return a small file's text, with Unix line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise FreezeError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config. Check the path.")
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FreezeError(f"{path}:{line}: this line is not UTF-8. Save the file as UTF-8.") from error
    except OSError as error:
        raise FreezeError(f"Cannot read {path} ({cause(error)}). {_WHAT_TO_GIVE}") from error


def _is_yaml(path: Path, text: str) -> bool:
    """Tell YAML from JSON by the file's suffix, or else by how its text starts."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return True
    return suffix != ".json" and not _starts_like_json(text.removeprefix(_BYTE_ORDER_MARK))


def _starts_like_json(text: str) -> bool:
    """Whether the text starts with `{` or `name = {`, after any comments."""
    tokens = [match[0] for match in islice(_JSON_TOKEN.finditer(text), 500)]
    words = [token for token in tokens if not token.startswith(_COMMENT_STARTS)]
    if words[:1] == ["{"]:
        return True
    _, _, assigned_value = "".join(words[:3]).partition("=")
    return assigned_value.startswith("{")


def _check_limits(config: ConfigFile, depth: int, items: int = 0) -> None:
    """Refuse a file that nests too deeply or has too many items."""
    if depth > MAX_DEPTH:
        raise FreezeError(f"{config.name} nests deeper than the limit of {MAX_DEPTH} levels, so it is not a config.")
    if items > MAX_YAML_ITEMS:
        raise FreezeError(f"{config.name} has more than the limit of {MAX_YAML_ITEMS:,} items, so it is not a config.")


def _parse_json(original: str, config: ConfigFile) -> object:
    """Parse the text as strict JSON. Failing that, parse it leniently and add a finding."""
    import hjson

    cleaned = _PYTHON_ASSIGNMENT.sub("", original.removeprefix(_BYTE_ORDER_MARK), count=1)
    _record_json_keys(cleaned, config)
    try:
        return json.loads(original)
    except ValueError as error:
        line = getattr(error, "lineno", 1)
        problem = getattr(error, "msg", error)

    # Hjson would read True as a string, and with it the rest of the line.
    cleaned = _JSON_TOKEN.sub(lambda match: _PYTHON_WORDS.get(match[0], match[0]), cleaned)
    try:
        data = hjson.loads(cleaned, object_pairs_hook=dict)
    except (ValueError, IndexError, OverflowError) as error:
        raise FreezeError(f"{config.name}:{line}: not JSON, even read leniently ({cause(error)}).") from error
    fix = (
        "Save it without a byte-order mark, comments or trailing commas, use plain double quotes, and write true, "
        "false and null in lower case."
    )
    config.add_syntax_error(f"it is not strict JSON ({problem})", fix, line)
    return data


def _record_json_keys(text: str, config: ConfigFile) -> None:
    """Record the line of every key in lenient JSON, under its dotted path."""
    open_blocks: list[str] = []  # the name of each block around the token; the first is the whole file
    key = ""  # the latest key, which names the block that opens next
    word = ""  # the latest string or bare word, which is a key if a colon follows
    line = 1
    position = 0
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        line += text.count("\n", position, match.start())
        position = match.start()
        if token in ("{", "["):
            open_blocks.append(key or f"[{position}]")  # an item of a list has no key, and needs a unique name
            key = ""
            _check_limits(config, len(open_blocks))
        elif token in ("}", "]"):
            if open_blocks:
                open_blocks.pop()
            key = ""
        elif token == ":" and word:
            key = word
            word = ""
            dotted_key = ".".join([*open_blocks[1:], key])
            config.record_key(dotted_key, line, "Trainer takes the last, and DeepSpeed refuses the file.")
        elif not token.startswith(_COMMENT_STARTS):
            word = token.strip("\"'")


def _parse_yaml(text: str, config: ConfigFile, skip_tags: bool) -> object:
    """Parse YAML within the limits, and record its keys. Tabs are accepted, with a finding."""
    import yaml

    class Loader(yaml.SafeLoader):
        """A SafeLoader to add rules to, which leaves PyYAML's own unchanged."""

    # PyYAML would read 2e-5 as text.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_NUMBER, list("0123456789"))
    if skip_tags:
        Loader.add_multi_constructor("", lambda *_: None)

    first_tab = _TAB_INDENT.search(text)
    if first_tab:
        line = text.count("\n", 0, first_tab.start()) + 1
        config.add_syntax_error("it is indented with tabs", "Indent with spaces.", line)
    text = text.expandtabs(2)

    try:
        _check_yaml_limits(text, config)
        _record_yaml_keys(yaml.compose(text, yaml.SafeLoader), config)
        return yaml.load(text, Loader)
    except FreezeError:  # is a ValueError too
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = getattr(mark, "line", 0) + 1
        problem = getattr(error, "problem", None) or cause(error)
        raise FreezeError(f"{config.name}:{line}: not a JSON or YAML config ({problem}).") from error


def _check_yaml_limits(text: str, config: ConfigFile) -> None:
    """Refuse YAML that is too deep or too long, from its stream of events, before any tree is built."""
    import yaml

    depth = 0
    for n_events, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        _check_limits(config, depth, n_events)


class _PendingNode(NamedTuple):
    """A YAML node whose keys have yet to be recorded."""

    node: "Node | None"
    path: list[str]
    is_merged: bool  # it was brought in by `<<:`


def _record_yaml_keys(root: "Node | None", config: ConfigFile) -> None:
    """Record the line of every key in a YAML tree, under its dotted path.

    Aliases are followed and counted, so a file that expands without bound is refused before it is loaded.
    """
    stack = [_PendingNode(root, [], is_merged=False)]
    n_items = 0
    while stack:
        node, path, is_merged = stack.pop()
        if node is None or not isinstance(node.value, list):  # an empty file, or a scalar
            continue
        for index, child in enumerate(node.value):
            n_items += 1
            _check_limits(config, len(path), n_items)
            if not isinstance(child, tuple):  # an item of a list
                stack.append(_PendingNode(child, [*path, f"[{index}]"], is_merged))
                continue

            key, value = child
            if key.tag == _MERGE_TAG:
                sources = value.value if value.id == "sequence" else [value]
                n_items += len(sources)
                # What `<<:` brings in belongs to this block, but the block's own keys win. So it is visited last.
                for source in sources:
                    stack.insert(0, _PendingNode(source, path, is_merged=True))
                continue

            name = key.value if isinstance(key.value, str) else f"[{index}]"
            dotted_key = ".".join([*path, name])
            line = key.start_mark.line + 1
            if is_merged:
                config.lines.setdefault(dotted_key, line)
            else:
                config.record_key(dotted_key, line, "The last one wins.")
            stack.append(_PendingNode(value, [*path, name], is_merged))
