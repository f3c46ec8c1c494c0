"""Configs are read as people save them, and what is no config is refused."""

import codecs
import json
import random
from pathlib import Path

import pytest

from helpers import tiny
from helpers.configs import RUN_5
from hf_freeze import FreezeError, lint_config
from hf_freeze.config.files import MAX_BYTES

SAVED_AS = {
    "plain": (RUN_5.encode(), False),
    "crlf": (RUN_5.replace("\n", "\r\n").encode(), False),
    "bom": (codecs.BOM_UTF8 + RUN_5.encode(), True),
    "comments": (RUN_5.replace("2,", '2, // it\'s "two" {').replace("1e9,", "1e9, # True").encode(), True),
    "trailing commas": (RUN_5.replace('"cpu"}', '"cpu",},').encode(), True),
    "python": (("ds_config = " + RUN_5.replace("true", "True").replace('"', "'")).encode(), True),
    "a replacement character": (RUN_5.replace("auto", "\ufffd").encode(), False),
    "old mac": (RUN_5.replace("\n", "\r").encode(), False),
}


@pytest.mark.parametrize("name", SAVED_AS)
@pytest.mark.smoke
def test_reported_run_5_however_it_was_saved(name):
    data, refused = SAVED_AS[name]
    Path("ds.json").write_bytes(data)
    findings = lint_config("ds.json")
    assert {(f.code, f.file, f.line) for f in findings if f.code != "syntax"} == {
        ("offload", "ds.json", 6),
        ("constant-lr", "ds.json", 8),
    }
    assert ("syntax" in tiny.codes(findings)) == refused


@pytest.mark.parametrize(
    ("name", "data", "line"),
    [
        ("ds.json", RUN_5.encode("utf-16"), 1),
        ("ds.json", RUN_5.replace('"cpu"', '"résumé"').encode("cp1252"), 6),
        ("ds.json", RUN_5.replace('"cpu"', "“cpu”").encode(), 6),
        ("ds.json", f"```json\n{RUN_5}\n```".encode(), 1),
        ("job.yaml", "bf16: true\n# déjà\n".encode("cp1252"), 2),
        ("job.yaml", b"bf16: true\n```\n", 2),
    ],
    ids=["utf-16", "windows-1252", "curly quotes", "a fence", "yaml in windows-1252", "a fence in yaml"],
)
def test_other_bytes_quotes_and_fences_get_an_error_with_the_line(name, data, line):
    Path(name).write_bytes(data)
    try:
        errors = [str(finding) for finding in lint_config(name) if finding.code == "syntax"]
    except FreezeError as error:
        errors = [str(error)]
    assert errors[0].startswith(f"{name}:{line}:")


@pytest.mark.smoke
def test_an_accelerate_file_is_followed_and_duplicates_are_found():
    Path("configs").mkdir()
    Path("configs/ds.json").write_text(RUN_5.replace('"stage": 2,', '"stage": 3, "stage": 2,'))
    yaml = "distributed_type: DEEPSPEED\nnum_processes: 4\nnum_processes: 1\n"
    yaml += "deepspeed_config:\n  deepspeed_config_file: {}\n"
    Path("configs/a.yaml").write_text(yaml.format("ds.json"))
    found = [(f.code, f.file, f.line) for f in lint_config("configs/a.yaml", "configs/ds.json")]
    assert sorted(found) == [
        ("constant-lr", "configs/ds.json", 8),
        ("duplicate-key", "configs/a.yaml", 3),
        ("duplicate-key", "configs/ds.json", 3),
        ("offload", "configs/ds.json", 6),
    ]
    Path("configs/a.yaml").write_text(yaml.format("gone.json"))
    with pytest.raises(FreezeError, match="a.yaml:5: deepspeed_config_file names gone.json"):
        lint_config("configs/a.yaml")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "", "no settings"),
        ("a.json", "[1, 2]", "no settings"),
        ("a.json", '{"hidden_size": 8}', "none of the usual keys"),
        ("a.json", '{"zero_optimization": {"stage": 2', "a.json:1: not JSON"),
        ("a.json", "[" * 100_000, "deeper than the limit"),
        ("a.json", " " * (MAX_BYTES + 1), "larger than 256 KiB"),
        ("a.yaml", "a: " + "[" * 500, "deeper than the limit"),
        ("a.yaml", BOMB, "limit of"),
        ("a.yaml", "a: !!python/object/apply:os.mkdir [ran]", "not a JSON or YAML"),
        ("notes.txt", "Remember the milk.", "no settings"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_config_is_refused(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(FreezeError, match=message):
        lint_config(name)


def test_altered_files_and_odd_values_give_findings_or_a_clear_error():
    chance = random.Random(0)
    texts = {"a.json": RUN_5, "a.yaml": (tiny.ROOT / "examples/fsdp.yaml").read_text()}
    outcomes = set()
    for _ in range(1200):
        name = chance.choice(list(texts))
        text = list(texts[name])
        for _ in range(chance.randint(1, 4)):
            text[chance.randrange(len(text))] = chance.choice([*"{}[]:,\"'#\n\t\\&*!-0\0", "", "null", "[]", "1e999"])
        Path(name).write_text("".join(text))
        try:
            outcomes.add(type(lint_config(name, args=["--max_steps", "9", "--bf16"])))
        except FreezeError:
            outcomes.add(FreezeError)
    assert outcomes == {list, FreezeError}
    for block in ("zero_optimization", "scheduler", "optimizer", "fp16"):
        for value in (None, True, 3, "x", [], [{}], {"stage": [], "type": {}, "params": 1, "offload_param": 2}):
            Path("a.json").write_text(json.dumps({block: value}))
            assert isinstance(lint_config("a.json", args=["--lr_scheduler_type", "cosine"]), list)


def test_text_from_a_file_cannot_drive_the_terminal():
    (finding,) = lint_config({"zero_optimization\x1b[2J": {}})
    assert "\x1b" not in str(finding) + finding.message
