"""The manual's commands for large models, with small ones, on a simulated card that is too small for a resident run."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers import card, tiny
from hf_freeze import verify_checkpoint
from hf_freeze.cli import main

pytestmark = pytest.mark.card
MIB = 2**20
# For each model of the manual: its kind, its depth, and a card for its stand-in, whose layers are 0.5 MiB each.
STAND_INS = {
    "Qwen/Qwen2.5-7B": ("qwen2", 28, 24 * MIB),
    "Qwen/Qwen2.5-32B": ("qwen2", 64, 52 * MIB),
    "meta-llama/Meta-Llama-3-70B": ("llama", 80, 16 * MIB),
}


def save_stand_in(kind, depth):
    tiny.model(kind, num_hidden_layers=depth, hidden_size=128, intermediate_size=512).bfloat16().save_pretrained("base")
    tiny.byte_tokenizer().save_pretrained("base")


def commands_in_the_manual():
    """The arguments of each, by its model."""
    page = (tiny.ROOT / "docs/streaming.md").read_text().replace("\\\n", "")
    common = re.search(r'COMMON="(.*)"', page)[1]
    lines = re.findall(r"(?m)^python examples/large_model.py --model (\S+) (.*)", page)
    return {name: shlex.split(rest.replace("$COMMON", common)) for name, rest in lines}


def trl_command_in_the_manual(model):
    page = (tiny.ROOT / "docs/streaming.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(rf"(?m)^hf-freeze (run trl sft --model_name_or_path {model} .*)", page)[1])


def saved_tensors(folder):
    return {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}


def losses_of_a_swept_run(result, folder):
    assert result.returncode == 0 and "loaded as it is called" not in result.stderr, result.stderr[-3000:]
    history = json.loads(Path(folder, "checkpoint-3/trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history]


def write_texts(texts):
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def test_every_command_has_a_stand_in():
    assert commands_in_the_manual().keys() == STAND_INS.keys()


@pytest.mark.parametrize("name", STAND_INS)
@pytest.mark.slow
def test_the_manuals_command_trains_saves_and_verifies(name, monkeypatch):
    def run_example(capacity, *more):
        words = ["--model", "base", *commands_in_the_manual()[name], "--max_steps", "2", "--report_to", "none", *more]
        monkeypatch.setattr(sys, "argv", ["large_model.py", *words])
        torch.manual_seed(0)
        with card.measured(capacity):
            runpy.run_path(str(tiny.ROOT / "examples/large_model.py"))

    kind, depth, capacity = STAND_INS[name]
    save_stand_in(kind, depth)
    monkeypatch.syspath_prepend(tiny.ROOT / "examples")
    resident = ["--freeze_stream_weights", "false", "--output_dir", "resident"]
    run_example(capacity)
    run_example(card.DEFAULT_CAPACITY, *resident)
    assert verify_checkpoint("out").verdict == verify_checkpoint("out/checkpoint-2").verdict == "ok"
    torch.testing.assert_close(saved_tensors("out"), saved_tensors("resident"), rtol=0, atol=0)
    with pytest.raises(torch.OutOfMemoryError):
        run_example(capacity, *resident)


@pytest.mark.slow
def test_trl_sft_with_streamed_lora(monkeypatch):
    def run_trl(capacity, *more):
        monkeypatch.setenv(card.CAPACITY_VARIABLE, str(capacity))
        job = "--model_name_or_path base --dataset_name data --dtype bfloat16 --use_peft --max_steps 4 --report_to none"
        job += " --per_device_train_batch_size 1 --lora_dropout 0 --freeze_top_layers 8"
        return tiny.command("run", "trl", "sft", *job.split(), *more)

    pytest.importorskip("trl")
    card.pass_on_to_children()
    save_stand_in("llama", 32)
    write_texts(f"sample {index} " * 3 for index in range(8))
    result = run_trl(8 * MIB, "--output_dir", "out", "--freeze_stream_weights")
    assert result.returncode == 0 and "8-31 streamed in both directions" in result.stderr, result.stderr[-3000:]
    assert "loaded as it is called" not in result.stderr and verify_checkpoint("out").verdict == "ok"
    assert any(tensor.any() for key, tensor in saved_tensors("out").items() if "lora_B" in key)
    with_own_map = ["--output_dir", "own", "--freeze_stream_weights", "--model_init_kwargs", '{"device_map": "auto"}']
    assert "has a device map" in run_trl(card.DEFAULT_CAPACITY, *with_own_map).stderr


@pytest.mark.slow
@pytest.mark.skipif(not tiny.V5, reason="transformers 4 does not stack experts")
def test_the_manuals_command_for_a_mixture_trains_on_a_card_a_quarter_of_its_size(monkeypatch):
    pytest.importorskip("trl")
    card.pass_on_to_children()
    tiny.model("mixtral", num_hidden_layers=16, hidden_size=128, intermediate_size=512).bfloat16().save_pretrained(
        "base"
    )
    tiny.byte_tokenizer().save_pretrained("base")
    write_texts(f"sample {index}" for index in range(8))
    monkeypatch.setenv(card.CAPACITY_VARIABLE, str(Path("base/model.safetensors").stat().st_size // 4))

    words = trl_command_in_the_manual("mistralai/Mixtral-8x22B-v0.1")
    small = "--model_name_or_path base --dataset_name data --gradient_accumulation_steps 4 --max_steps 2 --lora_r 2"
    result = tiny.command(*words, *small.split(), "--report_to", "none")
    assert result.returncode == 0 and "0-15 streamed in both directions" in result.stderr, result.stderr[-3000:]
    assert "loaded as it is called" not in result.stderr and verify_checkpoint("out").verdict == "ok"
    assert all(tensor.any() for key, tensor in saved_tensors("out").items() if "lora_B" in key)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_with_lora_on_every_layer_under_trl_sft_reaches_the_resident_runs_loss(monkeypatch):
    def losses(folder, capacity, *more):
        monkeypatch.setenv(card.CAPACITY_VARIABLE, str(capacity))
        job = f"--model_name_or_path {model} --dataset_name data --output_dir {folder} --dtype float32 --bf16 false"
        job += " --use_peft --lora_target_modules all-linear --lora_dropout 0 --learning_rate 1e-3 --max_steps 3"
        job += " --per_device_train_batch_size 1 --gradient_accumulation_steps 3 --logging_steps 1 --report_to none"
        result = tiny.command("run", "trl", "sft", *job.split(), "--freeze_top_layers", "0", *more)
        return losses_of_a_swept_run(result, folder)

    pytest.importorskip("trl")
    card.pass_on_to_children()
    model = tiny.from_hub("HuggingFaceTB/SmolLM2-135M")
    write_texts(f"{number} frozen layers stay on the host." for number in ("Two", "Twenty-three", "A hundred"))
    # The model takes 513 MiB.
    ours = losses("out", 400 * MIB, "--freeze_stream_weights")
    assert ours == pytest.approx(losses("resident", card.DEFAULT_CAPACITY), abs=1e-5) and ours[-1] < ours[0] - 0.1


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_is_fully_tuned_under_trl_sft_on_a_card_too_small_for_it_and_resumes_and_exports(monkeypatch):
    def losses(folder, capacity, *more):
        monkeypatch.setenv(card.CAPACITY_VARIABLE, str(capacity))
        job = f"--model_name_or_path {model} --dataset_name data --output_dir {folder} --dtype float32 --bf16 false"
        job += " --learning_rate 1e-4 --max_steps 3 --save_steps 2 --logging_steps 1 --report_to none"
        job += " --gradient_accumulation_steps 2 --packing false"
        result = tiny.command(*trl_command_in_the_manual("Qwen/Qwen2.5-7B"), *job.split(), *more)
        return losses_of_a_swept_run(result, folder)

    pytest.importorskip("trl")
    card.pass_on_to_children()
    model = tiny.from_hub("HuggingFaceTB/SmolLM2-135M")
    write_texts(f"{number} trainable layers stay on the host." for number in ("Two", "Twenty-three"))
    # The weights take 513 MiB, and Adam's state twice that.
    ours, weights = losses("out", 700 * MIB), saved_tensors("out")
    resident = losses("resident", card.DEFAULT_CAPACITY, "--freeze_stream_weights", "false", "--save_only_model")
    assert ours == pytest.approx(resident, abs=1e-4) and ours[-1] < ours[0] - 0.5
    shutil.rmtree("out/checkpoint-3")
    for path in Path("out").glob("model*.safetensors*"):
        path.unlink()
    assert losses("out", 700 * MIB, "--resume_from_checkpoint", "out/checkpoint-2") == ours
    assert main(["export", "out", "served", "--dtype", "float32"]) == 0
    torch.testing.assert_close(saved_tensors("served"), weights, rtol=0, atol=0)
