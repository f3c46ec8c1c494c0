"""The commands, as a user meets them."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import tiny
from helpers.configs import RUN_5
from helpers.models import reported
from hf_freeze.cli import main


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run plain.py --freeze_top_layers 2", "ended without a Trainer having been frozen"),
        ("run plain.py", "Say how many layers"),
        ("run plain.py --config gone.yaml", "gone.yaml does not exist"),
        ("run --freeze_also lm_head plain.py", "before any --freeze flag that takes a list"),
        ("run gone.py --freeze_top_layers 2", "gone.py does not exist"),
        ("run plain.py --freeze_top_layers", "needs a value"),
        ("run plain.py --freeze_top_layers half", "cannot be 'half'"),
        ("run plain.py --freeze_top_layer 2", "Did you mean --freeze_top_layers"),
        ("run -m plain --freeze_top_layers 2", "ended without a Trainer having been frozen"),
        ("plan m --seq_len 8 --use_peft", "give --lora_rank"),
        ("verify gone", "gone does not exist"),
        ("lint gone.json", "Cannot read gone.json"),
        ("lint ds.json --max_steps x", "--max_steps takes a whole number"),
        ("plan m --gpu_memory 80GB", "give --seq_len"),
        ("freeze", "invalid choice"),
    ],
)
def test_what_cannot_be_done_is_status_2_with_no_traceback(words, message):
    Path("plain.py").write_text("print('no Trainer here')")
    Path("ds.json").write_text(RUN_5)
    result = tiny.command(*words.split())
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False)


def test_import_help_version_and_lint_do_not_import_torch():
    Path("job.yaml").write_text("model_name_or_path: m\ndeepspeed: ds.json")
    Path("ds.json").write_text(RUN_5)
    for words, status, expected in [
        ("--help", 0, "verify"),
        ("--version", 0, "transformers "),
        ("lint ds.json", 1, "ds.json:6:"),
        ("lint job.yaml", 1, "ds.json:6:"),
    ]:
        result = tiny.command(*words.split(), program=["-X", "importtime", "-m", "hf_freeze"])
        assert result.returncode == status and expected in result.stdout and "\x1b" not in result.stdout
        assert not re.search(r"\| +(torch|transformers|deepspeed|numpy)$", result.stderr, re.MULTILINE)


def test_json_is_one_object_with_findings(capsys):
    tiny.saved_model()
    Path("run/checkpoint-1").mkdir(parents=True)
    Path("ds.json").write_text(RUN_5)
    plan = f"plan {reported('llama-7b')} --gpus 8 --gpu-memory 80GB --seq_len 512 --bf16 --output_dir x"
    plan += " --freeze_top_layers"
    capsys.readouterr()
    for words, status, key in [
        ("verify base", 0, "verdict"),
        ("verify .", 2, "verdict"),
        ("verify run/checkpoint-1", 1, "verdict"),
        ("verify gone", 2, "findings"),
        ("lint ds.json --bf16 True --output_dir x", 1, "findings"),
        ("lint ds.json --freeze_lint_ignore offload,constant-lr,unloadable-save", 0, "findings"),
        (f"{plan} 0", 1, "peak_tensor_bytes"),
        (f"{plan} 28 --zero_stage 3", 0, "fits"),
    ]:
        assert main([*words.split(), "--json"]) == status, words
        assert {key, "findings"} <= json.loads(capsys.readouterr().out).keys()
    main([*plan.split(), "0", "--verbose"])
    text = capsys.readouterr().out
    for part in ("no bearing on a step's memory: --output_dir", "#|#", "<- fewest that fit", "The best recipes"):
        assert part in text


def test_a_folder_with_nothing_of_a_model_is_not_called_corrupt_but_one_with_a_part_is(capsys):
    Path("folder").mkdir()
    Path("folder/notes.txt").write_text("to do")
    assert main(["verify", "folder"]) == 2 and "corrupt" not in capsys.readouterr().out
    Path("folder/training_args.bin").touch()
    assert main(["verify", "folder"]) == 1


def test_plan_owns_up_to_what_it_does_not_model_and_fails_a_run_that_is_ruined(capsys):
    plan = f"plan {tiny.saved_model()} --gpu_memory 80GB --seq_len 8 --json".split()
    capsys.readouterr()
    for flags, status, codes in [
        ("--use_unsloth", 0, ["not-modelled"]),
        ("--my_own_trick", 0, ["not-understood"]),
        ("--gradient_checkpointng", 0, ["not-understood", "unknown-key"]),
        ("--dtype float16", 1, ["fp16-weights"]),
    ]:
        assert main([*plan, *flags.split()]) == status
        assert [finding["code"] for finding in json.loads(capsys.readouterr().out)["findings"]] == codes


@pytest.mark.smoke
def test_plan_hears_every_freeze_flag(capsys):
    def plan(*flags):
        words = (
            f"plan {tiny.saved_model(tie_word_embeddings=True)} --gpu_memory 80GB --seq_len 8 --dtype bfloat16 --json"
        )
        capsys.readouterr()
        main([*words.split(), "--freeze_top_layers", "2", *flags])
        return json.loads(capsys.readouterr().out)

    plain = plan()
    slim = plan("--freeze_slim_checkpoints")
    assert plain["checkpoint_bytes"] - slim["checkpoint_bytes"] == plain["parts"]["frozen_weights"]
    assert plan("--freeze_untie_head")["trainable_parameters"] > plain["trainable_parameters"]
    assert plan("--freeze_trainable_dtype", "float32")["parts"]["gradients"] == 2 * plain["parts"]["gradients"]


@pytest.mark.parametrize("words", ["lint ds.json", "lint ds.json --json", "--version"])
def test_a_reader_that_has_gone_is_no_error(words):
    Path("ds.json").write_text(RUN_5)
    reading, writing = os.pipe()
    os.close(reading)
    line = [sys.executable, "-m", "hf_freeze", *words.split()]
    result = subprocess.run(line, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (result.returncode, result.stderr) == (int("lint" in words), "")


@pytest.mark.parametrize("name", ["模型\u3000一", "my\xa0model", "نیم\u200cفاصله", "it's a model"])
def test_the_command_that_we_print_names_the_real_path(name, capsys):
    Path(name, "global_step1").mkdir(parents=True)
    torch.save({}, f"{name}/global_step1/mp_rank_00_model_states.pt")
    main(["verify", name])
    command = re.search("Run: (.*)", capsys.readouterr().out)[1]
    assert shlex.split(command)[1:3] == [f"{name}/zero_to_fp32.py", name]
