"""Scripts and the demo, each started as a user starts it."""

import importlib
import json
import os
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


def assert_only_the_last_layers_moved(folder):
    base, tuned = (tiny.weights(AutoModelForCausalLM.from_pretrained(path)) for path in ("base", folder))
    for name in (name for name in base if "norm" not in name):
        assert torch.equal(base[name], tuned[name]) == any(prefix in name for prefix in tiny.llama_prefix()), name


def test_run_freezes_a_script_and_passes_its_status_through(script):
    result = tiny.command("run", script, *FLAGS, "--status", 7, "--lr_scheduler_type", "constant")
    assert result.returncode == 7, result.stderr
    assert "\nhf_freeze: warning [constant-lr]" in f"\n{result.stderr}" and "FreezeWarning" not in result.stderr
    assert_only_the_last_layers_moved("out")


# How a launcher passes its flags does not depend on transformers, and each start is slow.
@pytest.mark.parametrize("launcher", ["torchrun", *["accelerate", "deepspeed"] * tiny.V5])
def test_launchers_start_run(launcher, script):
    importlib.import_module("deepspeed")
    port = two_ranks.free_port()
    zero2, zero3 = (f"--deepspeed {tiny.ROOT}/examples/zero{stage}.json" for stage in (2, 3))
    program, flags, engine = {
        "torchrun": (
            f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m",
            zero3,
            "ZeRO-3",
        ),
        "accelerate": (
            f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 "
            f"--main_process_port {port} -m",
            "",
            "DDP",
        ),
        "deepspeed": (
            f"deepspeed.launcher.runner --num_gpus 2 --master_addr 127.0.0.1 --master_port {port} --module",
            zero2,
            "ZeRO-2",
        ),
    }[launcher]
    words = ["hf_freeze", "run", script, *FLAGS, *flags.split()]
    result = tiny.command(*words, program=["-m", *program.split()], env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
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


def texts():
    from datasets import Dataset

    return Dataset.from_list([{"text": f"sample number {index}"} for index in range(8)])


def test_the_sft_script_that_trl_ships():
    import trl

    texts().to_json("data/train.jsonl")
    flags = f"--model_name_or_path {tiny.saved_model()} --dataset_name data --bf16 false --learning_rate 0.01".split()
    script = Path(trl.__file__).parent / "scripts/sft.py"
    result = tiny.command(
        "run", script, *flags, *FLAGS[:-1], env={**os.environ, "HF_HOME": "home", "HF_HUB_OFFLINE": "1"}
    )
    assert result.returncode == 0 and "backward stopped at layer 2" in result.stderr, result.stderr[-3000:]
    assert_only_the_last_layers_moved("out")
