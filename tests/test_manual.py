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


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/freezing.md", "docs/storage.md", "docs/streaming.md"]
)
def test_the_manuals_code_runs(page, capsys):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (tiny.ROOT / page).read_text())
    Path("ds.json").write_text(RUN_5)
    tiny.saved_model("out")
    for block in blocks:
        given = dict(name="out", model=tiny.model(num_hidden_layers=48), args=tiny.arguments(), dataset=tiny.samples())
        exec(block, given)
    assert blocks and "froze layers" in capsys.readouterr().err


def test_only_the_documented_names_are_exported():
    documented = set(re.findall(r"(?m)^#+ `(\w+)", (tiny.ROOT / "docs/api.md").read_text()))
    assert documented == set(hf_freeze.__all__) and all(getattr(hf_freeze, name) for name in documented)
