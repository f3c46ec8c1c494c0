"""Changing the keys of a job's YAML, and the dialect of advice."""

import random
from pathlib import Path

import pytest
import yaml

from helpers import tiny
from hf_freeze import FreezeError, lint_config
from hf_freeze.config.flag_names import our_name
from hf_freeze.config.frameworks import FRAMEWORKS
from hf_freeze.config.job_editing import edited_yaml
from hf_freeze.launching.job_files import dialect_of

WRITTEN = [
    "1",
    "2e-5",
    "1.0e-4",
    "no",
    "'no'",
    '"a # b"',
    "[a, b]",
    "[\n  a,  # in\n  b\n]",
    "\n- a  # in\n- b",
    "\n  x: 1\n  y: [2]",
    "|\n  p\n  q",
    "",
    "é",
]
VALUES = [None, True, 3, 2e-5, 1e-4, "no", "a: b", "1e3", "x\ny", ["a", "off"], {"k": {"v": 5e-7}}]


def test_any_edit_keeps_every_comment_and_all_other_values():
    draw = random.Random(0)
    for _ in range(300):
        lines, comments = [], []
        for index in range(draw.randint(1, 6)):
            if draw.random() < 0.4:
                comments.append(f"# above {index}")
                lines += draw.choice([[], [""]]) + comments[-1:]
            lines.append(f"key{index}: {draw.choice(WRITTEN)}")
            if "\n" not in lines[-1] and draw.random() < 0.4:
                comments.append(f"# beside {index}")
                lines[-1] += f"  {comments[-1]}"
        text = "\n".join(lines) + "\n"
        changes = {f"key{index}": draw.choice(VALUES) for index in draw.sample(range(8), 3)} | {"last": 1}

        edited = edited_yaml(text, changes, remarks={})
        expected = {**yaml.safe_load(text), **changes}
        assert yaml.safe_load(edited) == {k: v for k, v in expected.items() if k not in changes or v is not None}
        assert edited.count("# in") == text.count("# in")
        assert all(comment in edited for comment in comments), (text, changes, edited)


def test_an_anchors_other_users_keep_their_value():
    text = "usual: &usual\n  optim: sgd\n<<: *usual\nsize: &size 4\neval_size: *size\n"
    edited = yaml.safe_load(edited_yaml(text, {"size": 1, "optim": "adafactor"}, remarks={}))
    assert edited == {"usual": {"optim": "sgd"}, "optim": "adafactor", "size": 1, "eval_size": 4}
    with pytest.raises(FreezeError, match="Write out its anchors"):
        edited_yaml(text, {"optim": None}, remarks={})


@pytest.mark.parametrize("framework", FRAMEWORKS.values(), ids=FRAMEWORKS)
def test_what_is_written_for_a_setting_is_read_as_that_setting(framework):
    for name in ("model", "lora_rank", "lora_targets", "per_device_train_batch_size", "optim", "use_liger_kernel"):
        assert our_name(framework.spelling(name)) == name


@pytest.mark.parametrize(
    ("job", "fix"),
    [
        ("base_model: m\nlr_scheduler: constant", "Pass lr_scheduler: cosine."),
        ("model_name_or_path: m\nlr_scheduler_type: constant", "Pass lr_scheduler_type: cosine."),
    ],
)
def test_lint_gives_its_fix_as_the_jobs_key_and_on_that_line(job, fix):
    Path("job.yaml").write_text(job)
    assert [(finding.fix, finding.line) for finding in lint_config("job.yaml")] == [(fix, 2)]


@pytest.mark.parametrize(
    ("command", "framework", "has_job_file"),
    [
        ("/env/bin/llamafactory-cli train job.yaml", "llamafactory", True),
        ("python -m axolotl.cli.train job.yaml", "axolotl", True),
        ("swift sft --model m --deepspeed ds.json", "swift", False),
        ("python trl.py --output_dir out", "trainer", False),
        ("torchrun sft.py --config job.yaml --assistant_only_loss", "trl", True),
    ],
)
def test_a_command_tells_its_dialect(command, framework, has_job_file):
    Path("job.yaml").write_text("output_dir: out")
    Path("ds.json").write_text('{"zero_optimization": {}}')
    assert dialect_of(command.split()) == (FRAMEWORKS[framework], has_job_file)


def test_a_runs_advice_is_in_the_words_of_its_job():
    Path("train.py").write_text(
        "from helpers import tiny\n"
        "tiny.train(tiny.model(num_hidden_layers=16, tie_word_embeddings=True), lr_scheduler_type='constant')"
    )
    Path("job.yaml").write_text("base_model: m\nfreeze_top_layers: -2")
    said = tiny.command("run", "train.py", "job.yaml").stderr
    assert "Pass lr_scheduler: cosine." in said and "(freeze_untie_head: true lets it train)" in said
    assert ", freeze_train_every: " in said and "FreezeTopN" not in said and "--" not in said
