"""`lint` and `plan` on a job's own file."""

import json
import shlex
from pathlib import Path

import pytest

from helpers import tiny
from helpers.configs import RUN_5
from hf_freeze import FreezeError, lint_config
from hf_freeze.cli import main
from hf_freeze.config.flags import take_flags

JOB = """# fine-tune
model_name_or_path: m
dataset_name: data
max_length: 64
learning_rate: 2e-5  # not a float to PyYAML
bf16: true
per_device_train_batch_size: 2
freeze_top_layers: 2
"""
FLAGS = "m --seq_len 64 --bf16 --per_device_train_batch_size 2 --freeze_top_layers 2"
FLAGS += " --dtype float32 --gradient_checkpointing --chunked_loss"  # TRL's defaults


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, "utf-8-sig", newline="\r\n")
    return name


@pytest.fixture
def plan(capsys):
    tiny.config().save_pretrained("m")

    def planned(words):
        capsys.readouterr()
        main(["plan", *shlex.split(words), "--gpu_memory", "80GB", "--gpus", "2", "--json"])
        return {key: value for key, value in json.loads(capsys.readouterr().out).items() if key != "assumptions"}

    return planned


def test_a_job_is_planned_as_its_flags_are_with_its_deepspeed_config_and_its_lora(plan):
    write("jobs/ds.json", "")
    Path("jobs/ds.json").write_text((tiny.ROOT / "examples/zero3.json").read_text())
    lora = "use_peft: true\nlora_r: 4\nlora_target_modules:\n- q_proj\n- v_proj\ndeepspeed: ds.json\n"
    flags = "--lora_r 4 --lora_target_modules q_proj v_proj --deepspeed jobs/ds.json --for trl --learning_rate 2e-5"
    expected = plan(f"{FLAGS} {flags}")
    assert plan(write("jobs/sft.yaml", JOB + lora)) == plan("--config jobs/sft.yaml") == expected
    assert expected["trainable_parameters"] == 2 * 4 * (64 + 48) and expected["parts"]["gathered_layers"]


def test_the_command_line_wins_in_a_plan(plan):
    job = {"model_name_or_path": "m", "cutoff_len": 64, "freeze_top_layers": 1, "freeze_also": ["lm_head"]}
    write("job.json", json.dumps(job))
    assert plan("job.json cutoff_len=32 --freeze_top_layers 3 --freeze_also norm") == plan(
        "m --seq_len 32 --freeze_top_layers 3 --freeze_also norm"
    )


def test_what_a_framework_does_unasked_is_planned(plan):
    tiny.config(dtype="bfloat16").save_pretrained("m")
    trl = plan(write("trl.yaml", JOB + "lora_r: 4"))
    assert trl["parts"] == plan(FLAGS)["parts"] and trl["findings"][0]["code"] == "idle-key"
    assert plan(write("trl.yaml", JOB + "fsdp: ''"))["parts"] == trl["parts"]
    axolotl = (
        "base_model: m\nsequence_len: 64\nadapter:\nlora_r: 4\nfsdp_version: 2\nfsdp_config: {offload_params: true}"
    )
    flags = "m --seq_len 64 --fsdp full_shard offload --per_device_train_batch_size 1 --dtype bfloat16 --bf16"
    assert plan(write("axolotl.yaml", axolotl + "\nflash_attention: true"))["parts"] == plan(flags)["parts"]


def test_trl_takes_every_flag_of_a_recipe_and_plans_the_same(plan):
    from trl.scripts.sft import make_parser

    job = write("job.yaml", JOB.replace("bf16: true", "bf16: false"))
    recipes = plan(job)["recipes"]
    for recipe in recipes:
        theirs = take_flags(shlex.split(recipe["flags"]))[1]
        make_parser().parse_args(theirs)
        pasted = plan(f"{job} {recipe['flags']}")
        assert pasted["peak_tensor_bytes"] + pasted["overhead_bytes"] == recipe["gpu_bytes"]
    assert "--bf16" in recipes[0]["flags"]


def test_a_models_config_is_no_job_and_may_follow_our_flags(plan):
    expected = plan("m --seq_len 8")
    tiny.config(model_name_or_path="another").save_pretrained("m")
    assert plan("--seq_len 8 m/config.json") == expected


def test_a_job_cannot_ask_for_a_models_code_to_be_run(plan):
    Path("m/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    Path("m/own.py").write_text("open('ran', 'w')")
    findings = plan(write("job.yaml", JOB + "trust_remote_code: true"))["findings"]
    assert "--trust_remote_code" in findings[0]["message"] and not Path("ran").exists()


def places(*configs, **settings):
    return {(finding.code, finding.file, finding.line) for finding in lint_config(*configs, **settings)}


def test_lint_follows_a_job_to_its_deepspeed_config():
    Path("ds.json").write_text(RUN_5)
    write("job.yaml", JOB + "deepspeed: ds.json\nlr_scheduler_type: cosine")
    expected = places("ds.json", args="--bf16 --learning_rate 2e-5 --lr_scheduler_type cosine".split())
    assert places("job.yaml") == expected and "scheduler-override" in {code for code, *_ in expected}
    assert places(write("plain.yaml", JOB + "lr_scheduler_type: cosine"), "ds.json") == expected


def test_lint_names_the_jobs_own_line_and_knows_that_adapters_are_fp32():
    traps = JOB + "dtype: bfloat16\nlr_scheduler_type: constant\nfreeze_rounding: nearest\n"
    assert places(write("job.yaml", traps)) == {("bf16-rounding", "job.yaml", 5), ("constant-lr", "job.yaml", 10)}
    assert places("job.yaml", args=["--lr_scheduler_type", "cosine"]) == {("bf16-rounding", "job.yaml", 5)}
    assert not places(write("job.yaml", traps + "use_peft: true\nfreeze_lint_ignore: [constant-lr]"))


def test_a_deepspeed_config_may_be_written_into_the_job_or_named_by_its_stage():
    block = "deepspeed:\n  zero_optimization:\n    stage: 2\n    reduce_bucket_size: 5e8\n    offload_optimizer:\n"
    assert places(write("job.yaml", JOB + block + "      device: cpu\n")) == {("offload", "job.yaml", 14)}
    assert tiny.codes(lint_config(write("job.yaml", JOB + "deepspeed: zero3_offload"))) == {"offload"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("freeze_kep: a", "job.yaml:9: freeze_kep is not a key"),
        ("freeze_cache_size: big", "job.yaml:9: cache_size cannot be read"),
        ("max_steps: many", "job.yaml: --max_steps takes a whole number"),
        ("deepspeed: gone.json", "Cannot read gone.json"),
    ],
)
def test_a_bad_job_gets_a_clear_error(line, message):
    with pytest.raises(FreezeError, match=message):
        lint_config(write("job.yaml", JOB + line))


def test_the_note_on_an_idle_key_can_be_ignored():
    job = write("trl.yaml", JOB + "lora_r: 4")
    assert tiny.codes(lint_config(job)) - tiny.codes(lint_config(job, ignore="idle-key")) == {"idle-key"}


@pytest.mark.parametrize(("n", "is_found"), [(4, False), (-4, False), (5, True), (-5, True), (0.9, False)])
def test_lint_finds_more_frozen_layers_than_a_local_model_has(n, is_found):
    tiny.config().save_pretrained("m")
    job = write("job.yaml", JOB.replace("freeze_top_layers: 2", f"freeze_top_layers: {n}"))
    assert places(job) == ({("bad-value", "job.yaml", 8)} if is_found else set())
