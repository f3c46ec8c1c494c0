"""Jobs that `hf-freeze plan --write` wrote for a real model's shape, run with a tiny model of the same depth."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import data_files, tiny
from helpers.models import REPORTED
from hf_freeze.cli import main


def plan(*words):
    """Run `hf-freeze plan --json` in this process, and return what it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        main(["plan", *map(str, words), "--json"])
    return json.loads(printed.getvalue())


def replace_by_stand_in(name, depth=None):
    """Put a tiny model where the config of the model in REPORTED is."""
    kind, real_depth, *_ = REPORTED[name]
    shutil.rmtree(name)
    tiny.model(
        kind, num_hidden_layers=depth or real_depth, hidden_size=256, intermediate_size=64
    ).bfloat16().save_pretrained(name)
    tiny.byte_tokenizer().save_pretrained(name)


def data_for(name):
    """Give the config of a model in REPORTED a tokenizer, and return the flags for some chats."""
    tiny.byte_tokenizer().save_pretrained(name)
    return ["--data", data_files.write("chats", rows=19)]  # too few to hold any out


def without_triton(path, framework):
    """Turn Triton's kernels off in a written job, since they need a real GPU."""
    keys = yaml.safe_load(Path(path).read_text())
    keys = {key: value for key, value in keys.items() if "liger" not in key and key != "plugins"}
    if framework == "axolotl":
        keys |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False)
    Path(path).write_text(yaml.safe_dump(keys, sort_keys=False))


def printed_commands(*words):
    """Run `hf-freeze plan --write` in this process, and return the commands that it prints, in order."""
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["plan", *map(str, words)]) == 0
    *afterwards, run = (
        line.strip() for line in printed.getvalue().splitlines() if line.strip().startswith("hf-freeze ")
    )
    return [run.replace("train.py", str(tiny.ROOT / "examples/from_job.py")), *afterwards]


def follow(commands, programs):
    """Run those commands. Each has to succeed with no warning of ours. Return all that they said."""
    said = ""
    for command in commands:
        result = start(command, programs)
        said += result.stdout + result.stderr
        assert result.returncode == 0, f"{command}\n{result.stdout[-700:]}{result.stderr[-2000:]}"
    warnings = re.findall(r"(?:warning|error) \[[a-z-]+\].*", said)
    assert not warnings, warnings
    return said


def answers(folder, questions, most_tokens=96):
    """Return a chat model's greedy answer to each question, and whether it stopped by its saved settings."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    found = []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=most_tokens, do_sample=False)[
            0, prompt["input_ids"].numel() :
        ]
        found.append((tokenizer.decode(written, skip_special_tokens=True), len(written) < most_tokens))
    return found


def start(command, programs):
    """Run a command that a plan printed, with the folder `programs` first on the PATH."""
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(shlex.split(command), env=environment, capture_output=True, text=True)


def what_changed(output_dir, base):
    """The layers whose saved weights differ from the base's, and the names of the modules outside them that do."""
    saved = min(Path(output_dir).rglob("*model.safetensors"), key=lambda path: len(path.parts))
    before = load_file(Path(base, "model.safetensors"))
    changed = []
    for key, tensor in load_file(saved).items():
        if "lora_" in key:
            is_changed = "lora_B" in key and tensor.any()
        else:
            is_changed = not tensor.to(before[key].dtype).equal(before[key])
        if is_changed:
            changed.append(key)
    layers = {int(match[1]) for key in changed if (match := re.search(r"layers\.(\d+)\.", key))}
    return sorted(layers), {key.split(".")[-2] for key in changed if "layers." not in key} - {"norm"}


def what_should_change(recipe):
    """What `what_changed` should find after a recipe from a plan's JSON."""
    outside = set()
    if recipe["whole_layers"] and "the head is frozen" not in recipe["caveats"]:
        outside.add("lm_head")
    if recipe["name"] == "full tuning":
        outside.add("embed_tokens")
    return recipe["layers"], outside
