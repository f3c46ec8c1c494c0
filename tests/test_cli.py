"""The commands, the launchers, TRL, the examples and the README, as a user meets them."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_freeze
import tiny
import two_ranks
from hf_freeze import FreezeTopN, verify_checkpoint
from hf_freeze.cli import main
from hf_freeze.trainer.flags import take_flags
from test_lint import RUN_5
from test_planning import reported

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
def script():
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
    assert "FreezeWarning: warning [constant-lr]" in result.stderr
    assert_only_the_last_layers_moved("out")


# How a launcher passes its flags does not depend on transformers, and each start is slow.
@pytest.mark.parametrize("launcher", ["torchrun", *["accelerate", "deepspeed"] * tiny.V5])
def test_launchers_start_run(launcher, script):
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


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run plain.py --freeze_top_layers 2", "ended without a Trainer having been frozen"),
        ("run plain.py", "Say how many layers"),
        ("run gone.py --freeze_top_layers 2", "gone.py does not exist"),
        ("run plain.py --freeze_top_layers", "needs a value"),
        ("run plain.py --freeze_top_layers half", "cannot be 'half'"),
        ("run plain.py --freeze_top_layer 2", "Did you mean --freeze_top_layers"),
        ("run torchrun --nproc-per-node 2 plain.py --freeze_top_layers 2", "torchrun ... -m hf_freeze run"),
        ("plan m --seq_len 8 --use_peft", "give --lora_rank"),
        ("verify gone", "gone does not exist"),
        ("lint gone.json", "Cannot read gone.json"),
        ("lint plain.py --max_steps x", "--max_steps takes a whole number"),
        ("plan m --gpu_memory 80GB", "give --seq_len"),
        ("freeze", "invalid choice"),
    ],
)
def test_what_cannot_be_done_is_status_2_with_no_traceback(words, message):
    Path("plain.py").write_text("print('no Trainer here')")
    result = tiny.command(*words.split())
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False)


def test_our_flags_are_taken_and_the_rest_left_in_order():
    words = (
        "a.py --lr 1 --freeze-top-layers=-8 --freeze_also x y --no_freeze_lint -v --freeze_slim_checkpoints --b".split()
    )
    flags, rest = take_flags(words)
    assert (flags.freeze_top_layers, flags.freeze_also) == ("-8", ["x", "y"])
    assert (flags.freeze_lint, flags.freeze_slim_checkpoints, rest) == (False, True, "a.py --lr 1 -v --b".split())


def test_import_help_version_and_lint_do_not_import_torch():
    Path("ds.json").write_text(RUN_5)
    for words, status, expected in [
        ("--help", 0, "verify"),
        ("--version", 0, "transformers "),
        ("lint ds.json", 1, "ds.json:6:"),
    ]:
        result = tiny.command(*words.split(), program=["-X", "importtime", "-m", "hf_freeze"])
        assert result.returncode == status and expected in result.stdout and "\x1b" not in result.stdout
        assert not re.search(r"\| +(torch|transformers|deepspeed|numpy)$", result.stderr, re.MULTILINE)


def test_json_is_one_object_with_findings(capsys):
    tiny.saved_model()
    Path("ds.json").write_text(RUN_5)
    plan = f"plan {reported('llama-7b')} --gpus 8 --gpu-memory 80GB --seq_len 512 --bf16 --output_dir x"
    plan += " --freeze_top_layers"
    capsys.readouterr()
    for words, status, key in [
        ("verify base", 0, "verdict"),
        ("verify .", 1, "verdict"),
        ("verify gone", 2, "findings"),
        ("lint ds.json --bf16 True --output_dir x", 1, "findings"),
        ("lint ds.json --freeze_lint_ignore offload,constant-lr,unloadable-save", 0, "findings"),
        (f"{plan} 0", 1, "peak_tensor_bytes"),
        (f"{plan} 28 --zero_stage 3", 0, "fits"),
    ]:
        assert main([*words.split(), "--json"]) == status, words
        assert {key, "findings"} <= json.loads(capsys.readouterr().out).keys()
    main([*plan.split(), "0"])
    text = capsys.readouterr().out
    assert all(
        part in text for part in ("no bearing on memory: --output_dir", "#|#", "<- fewest that fit", "Other ways")
    )


def test_plan_owns_up_to_what_it_does_not_model_and_fails_a_run_that_is_ruined(capsys):
    plan = f"plan {tiny.saved_model()} --gpu_memory 80GB --seq_len 8 --json".split()
    capsys.readouterr()
    for flags, status, code in [
        ("--load_in_4bit", 0, "not-modelled"),
        ("--gradient_checkpointng", 0, "unknown-key"),
        ("--dtype float16", 1, "fp16-weights"),
    ]:
        assert main([*plan, *flags.split()]) == status
        assert [finding["code"] for finding in json.loads(capsys.readouterr().out)["findings"]] == [code]


def test_offline_the_demo_says_so_and_runs_tiny():
    result = tiny.command("demo", "--json", env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": "empty"})
    assert "running --tiny instead" in result.stderr
    demo = json.loads(result.stdout)
    assert all(demo[run]["loss_after"] < demo[run]["loss_before"] - 1 for run in ("full", "frozen"))
    assert demo["frozen"]["verdict"] == "ok" and demo["frozen"]["sample"].startswith('The "with"')


def texts():
    from datasets import Dataset

    return Dataset.from_list([{"text": f"sample number {index}"} for index in range(8)])


def test_sft_trainer_with_the_flags_mixed_in():
    from dataclasses import dataclass

    from trl import SFTConfig, SFTTrainer

    @dataclass
    class Config(hf_freeze.FreezeArguments, SFTConfig):
        pass

    folder = tiny.saved_model()
    run = SFTTrainer(str(folder), tiny.arguments(kind=Config, freeze_top_layers=2, bf16=False), train_dataset=texts())
    run.train()
    plain = tiny.by_hand(AutoModelForCausalLM.from_pretrained(folder), *tiny.llama_prefix())
    arguments = tiny.arguments(kind=SFTConfig, bf16=False, gradient_checkpointing=False)
    reference = SFTTrainer(plain, arguments, train_dataset=texts())
    reference.train()
    tiny.assert_same_run(run, reference)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_trainer_leaves_the_reference_model_alone(lora):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    folder = tiny.saved_model()
    pairs = Dataset.from_list([{"prompt": f"say {index}", "chosen": " yes", "rejected": " no"} for index in range(4)])

    def run_with(prepare, *callbacks):
        policy = AutoModelForCausalLM.from_pretrained(folder)
        arguments = tiny.arguments(
            kind=DPOConfig, bf16=False, max_steps=6, learning_rate=1e-3, gradient_checkpointing=bool(callbacks)
        )
        run = DPOTrainer(
            prepare(tiny.with_lora(policy) if lora else policy),
            args=arguments,
            train_dataset=pairs,
            callbacks=list(callbacks),
        )
        run.train()
        return run

    def by_hand(policy):
        # Again before each pass, since PEFT thaws the adapters after each of the reference model's.
        policy.register_forward_pre_hook(lambda *_: tiny.by_hand(policy, *tiny.llama_prefix()) and None)
        return tiny.by_hand(policy, *tiny.llama_prefix())

    with tiny.warned() as warnings:
        run = run_with(lambda policy: policy, FreezeTopN(2, cache_dir="cache"))
    tiny.assert_same_run(run, run_with(by_hand), 1e-5)
    assert not warnings
    if not lora:
        tiny.assert_same_weights(run.ref_model, AutoModelForCausalLM.from_pretrained(folder))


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


@pytest.mark.parametrize(
    ("name", "words", "output"),
    [
        ("with_callback", "base", "out/callback"),
        ("with_flag", "--model base --output_dir out --freeze_top_layers 2 --max_steps 2 --report_to none", "out"),
        ("with_lora", "base", "out/lora"),
    ],
)
def test_the_examples(name, words, output, monkeypatch, capsys):
    tiny.saved_model()
    monkeypatch.syspath_prepend(tiny.ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *words.split()])
    runpy.run_path(str(tiny.ROOT / f"examples/{name}.py"))
    assert "backward stopped at layer 2" in capsys.readouterr().err
    assert Path(output, "hf_freeze.json").exists() and verify_checkpoint(output).verdict == "ok"


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/freezing.md"])
def test_the_manuals_code_runs(page, capsys):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (tiny.ROOT / page).read_text())
    Path("ds.json").write_text(RUN_5)
    tiny.saved_model("out")
    for block in blocks:
        exec(block, {"model": tiny.model(num_hidden_layers=48), "args": tiny.arguments(), "dataset": tiny.samples()})
    assert blocks and "froze layers" in capsys.readouterr().err


def test_only_the_documented_names_are_exported():
    documented = set(re.findall(r"(?m)^#+ `(\w+)", (tiny.ROOT / "docs/api.md").read_text()))
    assert documented == set(hf_freeze.__all__) and all(getattr(hf_freeze, name) for name in documented)
