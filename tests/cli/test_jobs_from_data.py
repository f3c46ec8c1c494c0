"""`hf-freeze plan --data`: what it takes from the data, and jobs that run as they are written."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from helpers import card, data_files, framework_keys, jobs, tiny
from helpers.data_files import END, assistant, user
from hf_freeze.cli import main, whole_files
from hf_freeze.config.flags import FLAGS
from hf_freeze.config.frameworks import FRAMEWORKS

MACHINE = "--gpus 1 --gpu_memory 24GB".split()
PROGRAMS = Path(sys.executable).parent


def written(*words):
    plan = jobs.plan(*words, *MACHINE, "--write", "job.yaml", "--overwrite")
    return plan, yaml.safe_load(Path("job.yaml").read_text())


def said(capsys, *words, status=0):
    assert main(["plan", *map(str, words), *MACHINE]) == status
    return "".join(capsys.readouterr())


def test_the_length_and_the_hours_come_from_the_data(capsys):
    model = data_files.tiny_model("base")
    rows = [{"prompt": "p" * 49, "completion": "c" * 50}] * 995 + [{"prompt": "p", "completion": "c" * 3000}] * 5
    words = [model, "--data", data_files.write_rows(rows), "--per_device_train_batch_size", 1]
    printed = said(capsys, *words)
    assert "1,000 prompts with completions, of 115 tokens" in printed and "A length of 192 cuts 0.5% of them" in printed
    plan = jobs.plan(*words, *MACHINE, "--num_train_epochs", 2)
    assert plan["hours"] * 3600 * plan["tokens_per_second"] == pytest.approx(2 * (995 * 100 + 5 * 192))
    assert "A length of 64 cuts 100.0% of them, and 44.1% of the tokens" in said(capsys, *words, "--seq_len", 64)


@pytest.mark.parametrize("framework", ["trl", "llamafactory", "axolotl", "swift"])
@pytest.mark.parametrize(("form", "task"), [("chats", "sft"), ("whole pairs", "dpo"), ("completions", "sft")])
def test_a_written_job_has_the_data_and_its_upkeep_and_is_planned_again_with_a_verdict(framework, form, task):
    Path("job-out").mkdir()
    plan, job = written(data_files.tiny_model("base"), "--data", data_files.write(form), "--for", framework)
    assert plan["task"] == task and job["output_dir"] == "job-out-2" and job["save_total_limit"] == 1
    assert {0.05} == {job[key] for key in job if key in FRAMEWORKS[framework].held_out_keys or "warmup" in key}
    again = jobs.plan("job.yaml", *MACHINE)
    assert (again["framework"], again["task"], again["not_modelled"], again["findings"]) == (framework, task, [], [])
    assert again["hours"] == pytest.approx(plan["recipes"][0]["hours"], rel=0.3)
    assert job.keys() - FLAGS.keys() - {"output_dir"} <= framework_keys.ours(framework) | {"pure_bf16"}


def test_trls_parser_has_every_key_of_our_advice_and_our_jobs():
    assert {"modules_to_save", "optim", "gradient_accumulation_steps"} <= framework_keys.named_in_advice()
    assert framework_keys.ours("trl") <= framework_keys.theirs("trl")
    for kind in ("base", "base with a template"):
        _, job = written(data_files.tiny_model(kind), "--data", data_files.write("chat pairs"))
        assert job.keys() - FLAGS.keys() <= framework_keys.theirs("trl", "dpo")


def test_data_is_named_where_it_is_if_the_framework_reads_it_and_else_copied_whole():
    model = data_files.tiny_model("base")
    _, job = written(
        model, "--data", data_files.write_rows(row | {"prompt": "p"} for row in data_files.rows_of("chats"))
    )
    assert job["datasets"] == [{"path": "json", "data_files": "data.jsonl", "columns": ["messages"]}]
    _, job = written(model, "--data", data_files.write("Alpaca"))
    copy = Path(job["datasets"][0]["data_files"]).read_text().splitlines()
    assert list(map(json.loads, copy)) == data_files.rows_of("chats") and job["assistant_only_loss"]


def test_where_trl_cannot_find_the_answers_they_become_completions_or_a_line_says_so(capsys):
    model = data_files.tiny_model("chat")
    _, job = written(model, "--data", data_files.write("chats"))
    assert (
        json.loads(Path("job-files/data.jsonl").read_text().splitlines()[0])
        == data_files.rows_of("chat completions")[0]
    )
    assert not job.keys() & {"assistant_only_loss", "chat_template_path", "eos_token"}
    long_chats = data_files.write_rows([{"messages": [user("q"), assistant("a")] * 2}])
    assert "whole chats are scored" in said(capsys, model, "--data", long_chats, "--write", "long.yaml")


def test_tokens_that_a_base_model_has_yet_to_learn_get_their_rows_in_every_recipe():
    model = data_files.tiny_model(
        "base with a template", hidden_size=1024, intermediate_size=8192, num_hidden_layers=10
    )
    words = [model, "--data", data_files.write("chats"), "--for", "trl", "--gpus", 1, "--gpu_memory", "2GiB"]
    recipes = jobs.plan(*words, "--host_memory", "1.5GB")["recipes"]
    assert any(0 < recipe["whole_layers"] < 10 for recipe in recipes)
    for recipe in recipes:
        rows = "--freeze_keep embed_tokens" if recipe["whole_layers"] else "--lora_modules_to_save embed_tokens lm_head"
        assert (rows in recipe["flags"] or recipe["name"] == "full tuning") and "freeze_also" not in recipe["flags"]


def test_a_jobs_own_data_is_read_and_gives_its_task_and_a_template_and_nothing_else_changes():
    model = data_files.tiny_model("base")
    Path("own").mkdir()
    own = dict(model_name_or_path=model, dataset_name="own", max_length=64, output_dir="mine")
    Path("own.yaml").write_text(yaml.safe_dump(own))
    data_files.write("plain pairs", path="own/train.jsonl")
    assert jobs.plan("own.yaml", *MACHINE)["task"] == "dpo"
    data_files.write("chats", path="own/train.jsonl")
    plan, job = written("own.yaml")
    assert plan["hours"] and job.items() >= own.items() and "save_total_limit" not in job
    assert Path(job["chat_template_path"]).is_file()
    _, job = written("own.yaml", "--data", data_files.write("texts"))
    assert "dataset_name" not in job and job["output_dir"] == "mine" and "chat_template_path" not in job


@pytest.mark.parametrize("framework", ["trl", "swift"])
@pytest.mark.parametrize(("old", "new"), [("texts", "chats"), ("chats", "texts"), ("chats", "chat pairs")])
def test_a_job_that_gets_other_data_keeps_no_key_that_was_for_the_old(framework, old, new):
    model, length = data_files.tiny_model("base"), ["--seq_len", 16]
    _, fresh = written(model, *length, "--data", data_files.write(new, path="new.jsonl"), "--for", framework)
    written(model, *length, "--data", data_files.write(old), "--for", framework)
    _, changed = written("job.yaml", "--data", "new.jsonl")
    harmless = {"eval_strategy", "eval_steps", "per_device_eval_batch_size", "test_split_size", "split_dataset_ratio"}
    harmless |= {"chat_template_path", "system"} if new == "texts" else set()
    assert changed.keys() - harmless == fresh.keys() - harmless


def test_new_data_leaves_the_users_split_template_and_checkpoints_alone(capsys):
    model, data = data_files.tiny_model("base"), data_files.write("chats")
    Path("mine/checkpoint-2").mkdir(parents=True)
    own = dict(
        model_name_or_path=model, dataset_name="d", max_length=64, output_dir="mine", chat_template_path="t.jinja"
    )
    Path("own.yaml").write_text(yaml.safe_dump(own))
    _, job = written("own.yaml", "--data", data, "--test_split_size", 0.2)
    assert (job["output_dir"], job["test_split_size"], job["chat_template_path"]) == ("job-out", 0.2, "t.jinja")
    assert "assistant_only_loss" not in job and "completion" in Path("job-files/data.jsonl").read_text()
    assert "save_total_limit" not in written("own.yaml", "--data", data, "--output_dir", "mine")[1]
    long_texts = data_files.write_rows([{"text": "a" * 639}] * 4)
    assert "cuts 100.0% of them, and 90.0%" in said(capsys, "own.yaml", "--data", long_texts, "--packing", "false")


def test_data_of_another_task_than_the_jobs_is_refused(capsys):
    words = [data_files.tiny_model("base"), "--for", "llamafactory", "--stage", "sft", "--data"]
    assert "stage asks for sft" in said(capsys, *words, data_files.write("plain pairs"), status=2)


def test_a_sample_suits_the_task_and_the_model():
    chat, base = data_files.tiny_model("chat", "chat"), data_files.tiny_model("base", "base")
    jobs_written = [written(*words, "--seq_len", 64)[1] for words in ([chat], [base], [base, "--beta", 0.1])]
    assert [(job["dataset_name"], "chat_template_path" in job) for job in jobs_written] == [
        ("trl-lib/Capybara", False),
        ("trl-lib/Capybara", True),
        ("trl-lib/tldr-preference", False),
    ]


def test_a_write_that_fails_leaves_nothing_and_an_overwritten_job_stays_private(monkeypatch, capsys):
    from hf_freeze.data.files import data_sample

    monkeypatch.setattr(data_sample, "MOST_ROWS_READ", 10)
    model, data = data_files.tiny_model("base"), data_files.write_rows([*data_files.rows_of("Alpaca"), {"input": ""}])
    assert "data.jsonl:41" in said(capsys, model, "--data", data, "--write", "job.yaml", status=2)
    assert sorted(os.listdir()) == ["data.jsonl", "m"]
    Path("job.yaml").touch(0o600)
    whole_files.write_together({Path("job.yaml"): ["a: 1"]}, overwrite=True, folder=Path("job-files"))
    assert Path("job.yaml").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
@pytest.mark.card
@pytest.mark.parametrize(
    ("framework", "form", "kind", "recipe"),
    [
        ("trl", "chats", "base with a template", 2),
        ("trl", "texts", "base", 1),
        ("trainer", "ShareGPT", "base", 1),
    ],
)
def test_the_printed_commands_work_with_no_edit_and_no_warning(framework, form, kind, recipe):
    model = data_files.tiny_model(kind)
    words = [model, *MACHINE, "--data", data_files.write(form), "--for", framework, "--recipe", recipe]
    commands = jobs.printed_commands(*words, *["--seq_len", 16] * (form == "texts"), "--write", "job.yaml")
    card.pass_on_to_children()
    assert "eval_loss" in jobs.follow(commands, PROGRAMS)
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained("job-out-export")
    assert bool(tokenizer.chat_template) == (form != "texts")
    if kind == "base with a template":
        head = load_file("job-out-export/model.safetensors")["lm_head.weight"]
        assert tokenizer.eos_token == END and not head[-1].equal(head[-2])


@pytest.mark.slow
@pytest.mark.cpu
def test_trl_holds_out_the_same_rows_each_time():
    words = [
        data_files.tiny_model("base"),
        "--use_cpu",
        "--data",
        data_files.write("chats", rows=200),
        "--max_steps",
        1,
    ]
    run, *_ = jobs.printed_commands(*words, "--write", "job.yaml")
    losses = []
    for folder in ("first", "second"):
        jobs.follow([f"{run} --output_dir {folder}"], PROGRAMS)
        history = json.loads(Path(folder, "checkpoint-1/trainer_state.json").read_text())["log_history"]
        losses.append([entry["eval_loss"] for entry in history if "eval_loss" in entry])
    assert losses[0] == losses[1] != []


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.hub
@pytest.mark.parametrize("form", ["chats", "pairs"])
def test_a_real_base_model_learns_to_answer_and_stop(form):
    model = tiny.from_hub("HuggingFaceTB/SmolLM2-135M")
    sums = [(f"What is {a} plus {b}?", f"{a} + {b} = {a + b}\n#### {a + b}") for a in range(12) for b in range(10)]
    data = data_files.write_gsm8k(sums if form == "chats" else sums[:8], form)
    jobs.follow(jobs.printed_commands(model, "--use_cpu", "--data", data, "--write", "job.yaml"), PROGRAMS)
    if form == "chats":
        ((answer, has_stopped),) = jobs.answers("job-out-export", ["What is 13 plus 4?"])
        assert answer.startswith("13 + 4 =") and "####" in answer and has_stopped
