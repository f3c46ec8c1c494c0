"""The examples and the manual's code run as written."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import hf_freeze
from helpers import tiny
from helpers.configs import RUN_5
from hf_freeze import verify_checkpoint
from hf_freeze.cli import main

TUTORIAL_MODEL = "HuggingFaceTB/SmolLM2-135M"


def python_blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", (tiny.ROOT / page).read_text())


def prose(page):
    """A page's text without its code blocks."""
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def follow_the_tutorial(capsys):
    """Run its blocks as one script, check what it promises, and return what hf_freeze printed."""
    names = {}
    exec("\n".join(python_blocks("docs/tutorial.md")), names)
    printed = capsys.readouterr()
    assert names["after"] != names["before"]
    assert "verdict: ok" in printed.out and "verified the model in out/final" in printed.err
    assert "hf_freeze: finished: trained layers 26-29" in printed.err
    commands = re.findall(r"(?m)^hf-freeze (export .*)", (tiny.ROOT / "docs/tutorial.md").read_text())
    assert [main(command.split()) for command in commands] == [0, 0]
    said = capsys.readouterr().out
    assert "29: " in said and "warning" not in said
    last_command = re.findall(r"(?m)^hf-freeze (.*)", (tiny.ROOT / "docs/tutorial.md").read_text())[-1]
    assert last_command.startswith("compare") and main(last_command.split()) == 0
    print(capsys.readouterr().out)
    served = names["AutoModelForCausalLM"].from_pretrained("out/served", dtype="float32")
    loss = names["Trainer"](served, names["args"], eval_dataset=names["samples"][:4]).evaluate()["eval_loss"]
    print(f"before {names['before']:.4f}, after {names['after']:.4f}, exported {loss:.4f}")
    assert abs(loss - names["after"]) < abs(names["before"] - names["after"]) / 20
    return printed.err


def test_the_tutorial_with_a_tiny_model(capsys):
    # A local folder of the model's name is loaded in place of the Hub's.
    tiny.saved_model(TUTORIAL_MODEL, num_hidden_layers=30)
    follow_the_tutorial(capsys)


@pytest.mark.hub
@pytest.mark.slow
def test_the_tutorial_with_the_real_model_starts_as_the_readme_shows(capsys):
    link = Path(TUTORIAL_MODEL)
    link.parent.mkdir()
    link.symlink_to(tiny.from_hub(TUTORIAL_MODEL))
    shown = re.search(r"(?s)```text\n(.*?)```", (tiny.ROOT / "README.md").read_text())[1]
    what_froze = "\n".join(shown.splitlines()[:3])
    assert what_froze in follow_the_tutorial(capsys)


def test_every_link_and_anchor_leads_somewhere():
    broken = []
    for page in [*tiny.ROOT.glob("*.md"), *tiny.ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


@pytest.mark.parametrize(
    ("name", "words", "output"),
    [
        ("with_callback", "base", "out/callback"),
        ("with_flag", "--model base --output_dir out --freeze_top_layers 2 --max_steps 2 --report_to none", "out"),
        ("with_lora", "base", "out/lora"),
        ("streamed", "base", "out/streamed"),
        (
            "large_model",
            "--model base --output_dir out --freeze_top_layers -2 --lora_rank 4 --freeze_stream_weights "
            "--gradient_checkpointing --max_steps 2 --report_to none",
            "out",
        ),
    ],
)
def test_the_examples(name, words, output, monkeypatch, capsys):
    tiny.saved_model()
    monkeypatch.syspath_prepend(tiny.ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *words.split()])
    runpy.run_path(str(tiny.ROOT / f"examples/{name}.py"))
    assert "backward stopped at layer 2" in capsys.readouterr().err
    assert Path(output, "hf_freeze.json").exists() and verify_checkpoint(output).verdict == "ok"


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/freezing.md", "docs/streaming.md"])
def test_the_manuals_code_runs(page, capsys):
    blocks = python_blocks(page)
    Path("ds.json").write_text(RUN_5)
    tiny.saved_model("out")
    for block in blocks:
        given = dict(name="out", model=tiny.model(num_hidden_layers=48), args=tiny.arguments(), dataset=tiny.samples())
        exec(block, given)
    assert blocks and "froze layers" in capsys.readouterr().err


def test_only_the_documented_names_are_exported():
    documented = set(re.findall(r"(?m)^#+ `(\w+)", (tiny.ROOT / "docs/api.md").read_text()))
    assert documented == set(hf_freeze.__all__) and all(getattr(hf_freeze, name) for name in documented)
