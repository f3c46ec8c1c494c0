"""Does each job that `hf-freeze plan --write` writes run in its framework, and train what it says?

python benchmarks/written_jobs.py llamafactory PATH/TO/ITS/ENVIRONMENT [--only PART ...] [--gsm8k train.jsonl]

The framework is trl, llamafactory, axolotl or swift. Each pins its own transformers, so it has an environment of its
own, with hf_freeze installed. Jobs run on the GPU if there is one, and else on the tests' simulated card. That runs no
Triton kernel, so for pairs axolotl's `_apply_trl_trainer_utils_patches` has to be taken out there. The parts:

keys     every key that our advice or a job can have is one of the framework's parser
recipes  each recipe for Qwen2.5-7B on a 24 GB card, for two steps with a tiny model of that depth
forms    each form of data and each kind of template, with a tiny model: the three commands, and no warning
gsm8k    likewise SmolLM2-135M with GSM8K as chats and as pairs, and whether the chat model answers and stops
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from on_a_card import GPU, TESTS, card

# isort: split
from helpers import data_files, framework_keys, jobs
from helpers.models import reported
from quality_run import read_records

MODEL = "qwen2.5-7b"
MACHINE = "--gpus 1 --gpu_memory 24GB --host_memory 64GB".split()
# The form of the data, the kind of model, and the recipe.
FORMS = [
    ("texts", "base", 1),
    ("completions", "base", 1),
    ("plain pairs", "base", 1),
    ("ShareGPT", "chat", 1),
    ("chat pairs", "chat", 2),
    ("chats", "base with a template", 2),
]


def check_keys(framework, programs):
    asked = [programs / "python", "-m", "helpers.framework_keys", framework]
    theirs = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    lacking = framework_keys.ours(framework) - set(theirs)
    assert not lacking, lacking
    return "all are its parser's"


def check_form(framework, programs, form, kind, recipe):
    model, data = data_files.tiny_model(kind), data_files.write(form)
    words = [model, *MACHINE, "--data", data, "--for", framework, "--recipe", recipe, "--max_steps", 2]
    commands = jobs.printed_commands(*words, "--write", "job.yaml")
    jobs.without_triton("job.yaml", framework)
    jobs.follow(commands, programs)
    return "no warning"


def check_gsm8k(framework, programs, path, form):
    records = read_records(path)
    data = data_files.write_gsm8k(records[: 200 if form == "chats" else 20], form)
    words = ["HuggingFaceTB/SmolLM2-135M", *MACHINE, "--data", data, "--for", framework]
    jobs.follow(jobs.printed_commands(*words, "--write", "job.yaml"), programs)
    if form != "chats":
        return "no warning"
    answers = jobs.answers("job-out-export", [question for question, _ in records[-8:]])
    stopped = sum(has_stopped for _, has_stopped in answers)
    assert stopped > len(answers) / 2, answers
    return f"no warning; {stopped} of {len(answers)} answers stopped, such as {answers[0][0]!r}"


def check_recipes(framework, programs):
    words = [reported(MODEL, dtype="bfloat16"), *MACHINE, "--for", framework, *"--seq_len 1024 --max_steps 2".split()]
    words += jobs.data_for(MODEL)
    written = []
    for number in range(1, len(jobs.plan(*words)["recipes"]) + 1):
        plan = jobs.plan(*words, "--write", f"{number}.yaml", "--recipe", number)
        assert jobs.plan(f"{number}.yaml", *MACHINE)["fits"], number
        written.append((number, plan["command"], plan["recipes"][number - 1]))
    jobs.replace_by_stand_in(MODEL)
    for number, command, recipe in written:
        jobs.without_triton(f"{number}.yaml", framework)
        is_on_host = recipe["caveats"] and recipe["caveats"][0].startswith("trains in")
        # The tiny model is to be as short of room as the real one.
        result = jobs.start(command + " --freeze_gpu_memory 100MB" * bool(is_on_host), programs)
        said = result.stdout + result.stderr
        assert result.returncode == 0, said[-4000:]
        if is_on_host:
            assert "on the host, for lack of room" in said and "loaded as it is called" not in said, said[-4000:]
        assert jobs.what_changed(f"{number}-out", MODEL) == jobs.what_should_change(recipe), recipe["name"]
    return f"as planned: {', '.join(recipe['name'] for _, _, recipe in written)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("framework")
    parser.add_argument("environment", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of the names of checks")
    parser.add_argument("--gsm8k", type=os.path.abspath)
    options = parser.parse_args()
    checks = {"keys": check_keys, "recipes": check_recipes}
    for form, kind, recipe in FORMS:
        checks[f"forms: {form}, {kind}"] = partial(check_form, form=form, kind=kind, recipe=recipe)
    for form in ("chats", "pairs") if options.gsm8k else ():
        checks[f"gsm8k: {form}"] = partial(check_gsm8k, path=options.gsm8k, form=form)

    os.environ.update(PYTHONPATH=str(TESTS), AXOLOTL_DO_NOT_TRACK="1")
    if not GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        card.pass_on_to_children()
    programs, failures = options.environment.resolve() / "bin", 0
    for name, check in checks.items():
        if not name.startswith(tuple(options.only)):
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                outcome = check(options.framework, programs)
            except AssertionError as error:
                outcome, failures = f"FAILED\n{error}", failures + 1
        print(f"{options.framework}, {name}: {outcome}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
