"""Reading a config as people save and paste it, with the line of every key."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..findings import Finding, FreezeError
from ..text import cause

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_YAML_ITEMS = 20_000
_WHAT_TO_GIVE = "Give a job's YAML or JSON, a DeepSpeed JSON or an accelerate YAML."

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_TOKEN = re.compile(rf"{_STRING}|(?:#|//)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|[{{}}\[\]:]|[^\s{{}}\[\]:,\"']+|[\"'][^\n]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null", "TRUE": "true", "FALSE": "false"}
# What word processors put in, as characters and as the bytes that Windows saves them as.
_TYPOGRAPHY = str.maketrans("“”‘’\xa0\udc93\udc94\udc91\udc92\udca0", "\"\"'' " * 2, "\u200b\ufeff")
_CURLY = "“”‘’\udc91-\udc94"
_PASTED_YAML = re.compile(rf"(?m)(?<=[:-]\s)[{_CURLY}][^{_CURLY}\n]*[{_CURLY}](?= *$| +#)|[\xa0\udca0\u200b\ufeff]")
_MERGE_TAG = "tag:yaml.org,2002:merge"


@dataclass
class ConfigFile:
    name: str
    data: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)  # by dotted key
    findings: list[Finding] = field(default_factory=list)

    def note_key(self, key: str, line: int, consequence: str) -> None:
        if key in self.lines:
            message = f"{key} is set twice, first on line {self.lines[key]}. {consequence}"
            self.findings.append(Finding("duplicate-key", "warning", message, "Delete one.", self.name, line))
        self.lines[key] = line

    def place_of(self, key: str) -> tuple[str | None, int | None]:
        return self.name or None, self.lines.get(key)

    def refused(self, problem: str, fix: str, line: int = 1) -> None:
        message = f"Trainer and accelerate would refuse this file: {problem}."
        self.findings.append(Finding("syntax", "error", message, fix, self.name, line))


def read_config(path: Path, skip_tags: bool = False) -> ConfigFile:
    """With `skip_tags`, a YAML value that only its framework can build reads as None."""
    config = ConfigFile(str(path))
    text, encoding = read_text(path)
    # A fence comes along when a config is copied from a web page.
    body = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    is_yaml = path.suffix.lower() in (".yaml", ".yml") or (path.suffix.lower() != ".json" and not _opens_a_brace(body))
    # In YAML a curly quote is part of the text, as in a job's prompt, unless a pair of them encloses a value.
    body = (
        _PASTED_YAML.sub(lambda part: part[0].translate(_TYPOGRAPHY), body) if is_yaml else body.translate(_TYPOGRAPHY)
    )
    body = body.encode(errors="replace").decode()
    if re.search("[\udc80-\udcff]", text) or encoding not in ("utf-8", "utf-8-sig" if is_yaml else ""):
        config.refused("it has a byte-order mark, or is not saved as UTF-8", "Save it as plain UTF-8.")
    data = _parse_yaml(body, config, skip_tags) if is_yaml else _parse_json(text, body, config)
    if not isinstance(data, dict) or not data:
        raise FreezeError(f"{path} is not a config: it holds no settings. {_WHAT_TO_GIVE}")
    config.data = data
    return config


def read_text(path: Path) -> tuple[str, str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise FreezeError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config. Check the path.")
        encoding = json.detect_encoding(data)
        return re.sub(r"\r\n?", "\n", data.decode(encoding, "surrogateescape")), encoding
    except (OSError, UnicodeError) as error:
        raise FreezeError(f"Cannot read {path} ({cause(error)}). {_WHAT_TO_GIVE}") from error


def _opens_a_brace(text: str) -> bool:
    words = [token[0] for token, _ in zip(_TOKEN.finditer(text), range(500), strict=False)]
    words = [word for word in words if not word.startswith(("#", "//", "/*"))]
    return words[:1] == ["{"] or "".join(words[:3]).partition("=")[2].startswith("{")


def _refuse_past_limits(config: ConfigFile, depth: int, items: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise FreezeError(f"{config.name} nests deeper than the limit of {MAX_DEPTH} levels, so it is not a config.")
    if items > MAX_YAML_ITEMS:
        raise FreezeError(f"{config.name} has more than the limit of {MAX_YAML_ITEMS:,} items, so it is not a config.")


def _parse_json(text: str, body: str, config: ConfigFile) -> Any:
    import hjson

    body = re.sub(r"(?m)^[ \t]*\w{1,80}[ \t]*=[ \t]*(?=\{)", "", body, count=1)
    _locate_keys(body, config)
    try:
        return json.loads(text)
    except ValueError as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "msg", error)
    # Hjson would read True as a string, and with it the rest of the line.
    body = _TOKEN.sub(lambda token: _PYTHON_WORDS.get(token[0], token[0]), body)
    try:
        data = hjson.loads(body, object_pairs_hook=dict)
    except (ValueError, IndexError, OverflowError) as error:
        raise FreezeError(f"{config.name}:{line}: not JSON, even read leniently ({cause(error)}).") from error
    fix = "Remove comments and trailing commas, use double quotes, and write true, false and null in lower case."
    config.refused(f"it is not strict JSON ({problem})", fix, line)
    return data


def _locate_keys(text: str, config: ConfigFile) -> None:
    path: list[str] = []
    key, word, line, position = "", "", 1, 0
    for token in _TOKEN.finditer(text):
        line += text.count("\n", position, token.start())
        position = token.start()
        if token[0] in "{[":
            path.append(key or f"[{position}]")
            key = ""
            _refuse_past_limits(config, len(path))
        elif token[0] in "}]":
            del path[-1:]
            key = ""
        elif token[0] == ":" and word:
            key, word = word, ""
            config.note_key(".".join([*path[1:], key]), line, "Trainer takes the last, and DeepSpeed refuses the file.")
        elif not token[0].startswith(("#", "//", "/*")):
            word = token[0].strip("\"'")


def _parse_yaml(text: str, config: ConfigFile, skip_tags: bool) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """PyYAML's own reads 2e-5 as text."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+\.?\d*[eE][-+]?\d+$"), list("0123456789"))
    if skip_tags:
        Loader.add_multi_constructor("", lambda *_: None)
    if tabbed := re.search(r"(?m)^ *\t", text):
        config.refused("it is indented with tabs", "Indent with spaces.", text.count("\n", 0, tabbed.start()) + 1)
    text = text.expandtabs(2)
    try:
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            _refuse_past_limits(config, depth, count)
        _locate_nodes(yaml.compose(text, yaml.SafeLoader), config)
        return yaml.load(text, Loader)
    except FreezeError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        problem = getattr(error, "problem", None) or cause(error)
        raise FreezeError(f"{config.name}:{line}: not a JSON or YAML config ({problem}).") from error


def _locate_nodes(root: Any, config: ConfigFile) -> None:
    """Aliases are followed and counted, so a file that expands without bound is refused before it is loaded."""
    pending, count = [(root, list[str](), False)], 0
    while pending:
        node, path, is_merged = pending.pop()
        children = getattr(node, "value", "")
        for index, child in enumerate(children if isinstance(children, list) else ()):
            count += 1
            _refuse_past_limits(config, len(path), count)
            key, value = child if isinstance(child, tuple) else (None, child)
            if key is not None and key.tag == _MERGE_TAG:
                # What `<<:` brings in belongs to this block, and yields to the block's own keys.
                sources = value.value if value.id == "sequence" else [value]
                count += len(sources)
                pending[:0] = [(source, path, True) for source in reversed(sources)]
                continue
            name = key.value if key is not None and isinstance(key.value, str) else f"[{index}]"
            dotted = ".".join([*path, name])
            if key is not None and is_merged:
                config.lines.setdefault(dotted, key.start_mark.line + 1)
            elif key is not None:
                config.note_key(dotted, key.start_mark.line + 1, "The last one wins.")
            pending.append((value, [*path, name], is_merged))
