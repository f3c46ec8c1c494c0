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

from helpers import tiny
from helpers.models import REPORTED
from hf_freeze.cli import main

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
# What a user would put in place of the sample data.
OWN_DATA = {
    "trl": {"dataset_name": "data"},
    "trainer": {"dataset_name": "data"},
    "llamafactory": {"dataset": "own", "dataset_dir": "data", "template": "default"},
    "axolotl": {"datasets": [{"path": "data/train.jsonl", "type": "alpaca"}], "dataset_num_proc": 1},
    "swift": {"dataset": "data/train.jsonl", "model_type": "qwen2", "template": "default"},
}


def plan(*words):
    """Run `hf-freeze plan --json` in this process, and return what it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        main(["plan", *map(str, words), "--json"])
    return json.loads(printed.getvalue())


def replace_by_stand_in(name, depth=None):
    """Put a tiny model where the config of the model in REPORTED is, and write data for it."""
    kind, real_depth, *_ = REPORTED[name]
    shutil.rmtree(name)
    tiny.model(
        kind, num_hidden_layers=depth or real_depth, hidden_size=256, intermediate_size=64
    ).bfloat16().save_pretrained(name)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(name)
    rows = [{"instruction": f"say {index}", "input": "", "output": f"it is {index}"} for index in range(64)]
    Path("data").mkdir(exist_ok=True)
    Path("data/train.jsonl").write_text("".join(json.dumps({**row, "text": row["output"]}) + "\n" for row in rows))


def with_own_data(path, framework, output_dir):
    """Edit a written job as its user would. Triton's kernels are turned off too, since they need a real GPU."""
    keys = yaml.safe_load(Path(path).read_text())
    keys = {key: value for key, value in keys.items() if "liger" not in key and key != "plugins"}
    if framework == "axolotl":
        keys |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False)
    Path(path).write_text(yaml.safe_dump(keys | OWN_DATA[framework] | {"output_dir": output_dir}, sort_keys=False))
    if framework == "llamafactory":
        Path("data/dataset_info.json").write_text(json.dumps({"own": {"file_name": "train.jsonl"}}))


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
