"""Scripts and the demo, each started as a user starts it."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import tiny, two_ranks

pytestmark = pytest.mark.slow
# Knows nothing of hf_freeze. On a CPU, DeepSpeed needs the lines that mention it.
SCRIPT = """
import os, sys
os.environ["HF_HOME"] = "set-before-the-import"
from dataclasses import dataclass
import huggingface_hub, transformers
from sibling import data

@dataclass
class Own(transformers.TrainingArguments):
    freeze_vision: bool = False
    status: int = 0

if __name__ == "__main__":
    assert huggingface_hub.constants.HF_HOME == "set-before-the-import"
    if "--deepspeed" in sys.argv:
        import deepspeed
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    (args,) = transformers.HfArgumentParser(Own).parse_args_into_dataclasses()
    if args.deepspeed:
        deepspeed.init_distributed("gloo")
    trainer = transformers.Trainer(transformers.AutoModelForCausalLM.from_pretrained("base"), args, train_dataset=data)
    trainer.train()
    trainer.save_model()
    if args.world_size > 1:
        trainer.accelerator.end_training()
    sys.exit(args.status)
"""
FLAGS = "--output_dir out --max_steps 2 --use_cpu --report_to none --freeze_top_layers 2 --freeze_vision".split()


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # A launcher wants a card for each rank.
    tiny.saved_model()
    Path("code").mkdir()
    Path("code/sibling.py").write_text("data = [{'input_ids': [i, 5, 6], 'labels': [i, 5, 6]} for i in range(3, 35)]")
    Path("code/train.py").write_text(SCRIPT)
    return "code/train.py"


def assert_only_the_last_layers_moved(folder, *also):
    base, tuned = (tiny.weights(AutoModelForCausalLM.from_pretrained(path)) for path in ("base", folder))
    for name in (name for name in base if "norm" not in name):
        assert torch.equal(base[name], tuned[name]) == any(path in name for path in (*tiny.llama_prefix(), *also)), name


def test_run_freezes_a_script_and_passes_its_status_through(script):
    result = tiny.command("run", script, *FLAGS, "--status", 7, "--lr_scheduler_type", "constant")
    assert result.returncode == 7, result.stderr
    assert "\nhf_freeze: warning [constant-lr]" in f"\n{result.stderr}" and "FreezeWarning" not in result.stderr
    assert_only_the_last_layers_moved("out")


@pytest.mark.parametrize("goes_first", ["hf-freeze", "the launcher"])
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "deepspeed"])
def test_launchers(launcher, goes_first, script):
    importlib.import_module("deepspeed")
    port = two_ranks.free_port()
    zero2, zero3 = (f"--deepspeed {tiny.ROOT}/examples/zero{stage}.json" for stage in (2, 3))
    program, as_module, flags, engine = {
        "torchrun": (
            f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
            "-m",
            zero3,
            "ZeRO-3",
        ),
        "accelerate": (
            f"accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}",
            "-m",
            "",
            "DDP",
        ),
        "deepspeed": (
            f"deepspeed --num_gpus 2 --master_addr 127.0.0.1 --master_port {port}",
            "--module",
            zero2,
            "ZeRO-2",
        ),
    }[launcher]
    words, (name, *options) = [script, *FLAGS, *flags.split()], program.split()
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    if goes_first == "hf-freeze":
        result = tiny.command("run", name, *options, *words, env=environment)
    else:
        path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        result = tiny.command("hf_freeze", "run", *words, program=[path, *options, as_module], env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stderr.count("froze layers 0-1") == result.stderr.count(f"[engine] {engine}") == 1
    assert_only_the_last_layers_moved("out")


def test_offline_the_demo_says_so_and_runs_tiny():
    result = tiny.command("demo", "--json", env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": "empty"})
    assert "running --tiny instead" in result.stderr
    demo = json.loads(result.stdout)
    assert all(demo[run]["loss_after"] < demo[run]["loss_before"] - 1 for run in ("full", "frozen", "spaced"))
    assert demo["spaced"]["trainable_parameters"] < demo["frozen"]["trainable_parameters"]
    assert demo["frozen"]["verdict"] == "ok" and demo["frozen"]["sample"].startswith('The "with"')


@pytest.mark.parametrize(("kind", "ranks"), [("sft", 1), ("dpo", 2)])
def test_the_trl_command_with_our_keys_in_its_yaml(kind, ranks, monkeypatch):
    importlib.import_module("trl")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pairs = [{"prompt": f"say {index}", "chosen": " yes", "rejected": " no"} for index in range(8)]
    rows = pairs if kind == "dpo" else [{"text": pair["prompt"]} for pair in pairs]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = f"""
model_name_or_path: {tiny.saved_model()}
dataset_name: data
output_dir: out
max_steps: 2
per_device_train_batch_size: 2
learning_rate: 1e-2
bf16: false
use_cpu: true
report_to: none
freeze_top_layers: 1
freeze_also: lm_head
model_init_kwargs: {{device_map: null}}
"""
    Path("job.yaml").write_text(job)
    launch = f"--nproc_per_node 2 --master_addr 127.0.0.1 --master_port {two_ranks.free_port()}".split() * (ranks - 1)
    environment = {**os.environ, "HF_HOME": "home", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = tiny.command(
        "run", "trl", kind, "--config", "job.yaml", *launch, "--freeze_top_layers", 2, env=environment
    )
    assert result.returncode == 0 and result.stderr.count("backward stopped at layer 2") == 1, result.stderr[-3000:]
    assert ("[engine] DDP" in result.stderr) == (ranks == 2) and "hf_freeze: warning" not in result.stderr
    assert_only_the_last_layers_moved("out", "lm_head")


def test_a_script_may_import_our_callbacks_before_trainer(script):
    Path(script).write_text(
        f"from hf_freeze import LintConfig\nLintConfig()\n{SCRIPT.replace('assert hugg', '# hugg')}"
    )
    result = tiny.command("run", script, *FLAGS)
    assert result.returncode == 0 and result.stderr.count("froze layers 0-1") == 1, result.stderr[-3000:]
    assert_only_the_last_layers_moved("out")


def test_a_loop_without_trainer_is_told_at_its_first_step():
    loop = "optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])\nfor step in range(3): optimizer.step(); "
    Path("loop.py").write_text(f"import sys, torch\n{loop}print('step', step, file=sys.stderr)")
    result = tiny.command("run", "-m", "loop", "--freeze_top_layers", 2)
    assert result.returncode == 2 and result.stderr.count("[no-trainer]") == 1
    assert result.stderr.index("[no-trainer]") < result.stderr.index("step 0")


def test_an_environment_without_this_package_is_stopped_before_it_trains(script):
    Path(script).write_text(f"import sys; sys.modules['hf_freeze'] = None\n{SCRIPT}")
    result = tiny.command("run", sys.executable, script, *FLAGS)
    assert result.returncode == 1 and "Install hf_freeze there too" in result.stderr and not Path("out").exists()


def test_the_start_up_hook_takes_its_wrapper_off_and_later_trainers_are_still_frozen():
    Path("twice.py").write_text(
        """
from transformers import Trainer, TrainingArguments
from helpers import tiny

for _ in range(2):
    model = Trainer(tiny.model(), TrainingArguments("out", report_to=[])).model
    assert not model.model.layers[1].mlp.up_proj.weight.requires_grad
assert "transformers" in Trainer.__init__.__wrapped__.__code__.co_filename
"""
    )
    result = tiny.command("run", "twice.py", "--freeze_top_layers", "2")
    assert result.returncode == 0, result.stderr
