"""What an earlier release stored still opens.

In data/, commit 281dfcf wrote the slim checkpoint-2, and 590d8b6 checkpoint-3. Commit 1194c48 wrote all of 1194c48/:
from its "base", a run of whole layers with fp32 masters, a LoRA run, and that run's export with --changes_only, whose
path of the base is made relative.
"""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from helpers import tiny
from helpers.exports import codes, export, load
from hf_freeze import FreezeTopN, FreezeTrainingArguments, verify_checkpoint

CHECKPOINT = tiny.ROOT / "tests/data/checkpoint-2"


def test_its_arguments_load_and_still_ask_for_the_same():
    stored = torch.load(CHECKPOINT / "training_args.bin", weights_only=False)
    assert type(stored) is FreezeTrainingArguments and stored.freeze_keep == ["lm_head"]
    subject = tiny.train(tiny.model(), *stored.callbacks(), save_strategy="steps").model
    assert [layer.mlp.up_proj.weight.requires_grad for layer in subject.model.layers] == [False, True, True, True]
    assert list(tiny.Path("out").glob("*/model-frozen*"))


def test_it_verifies_and_resumes():
    shutil.copytree(CHECKPOINT, "out/checkpoint-2")
    assert verify_checkpoint("out").findings == []
    subject = AutoModelForCausalLM.from_pretrained(CHECKPOINT)
    flags = dict(freeze_top_layers=1, freeze_slim_checkpoints=True, save_strategy="steps", max_steps=4)
    data = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}] * 8
    run = Trainer(subject, tiny.arguments(kind=FreezeTrainingArguments, **flags), train_dataset=data)
    run.train(resume_from_checkpoint=True)
    assert {int(state["step"]) for state in run.optimizer.state.values()} == {4}
    assert list(verify_checkpoint("out").checkpoints.values()) == ["ok", "ok"]


@pytest.fixture
def last_release():
    pytest.importorskip("peft")
    shutil.copytree(tiny.ROOT / "tests/data/1194c48", ".", dirs_exist_ok=True)


def logits(model):
    return model.cpu().eval()(input_ids=torch.tensor([[3, 4, 5]])).logits


def test_the_last_releases_folders_verify_and_export(last_release):
    from peft import PeftModel

    assert all(verify_checkpoint(folder).findings == [] for folder in ("layers", "lora", "shared"))
    with_lora = PeftModel.from_pretrained(load("base", dtype=torch.float32), "lora")
    trained = {"layers": load("layers/checkpoint-2", dtype=torch.float32), "lora": with_lora, "shared": with_lora}
    for folder, model in trained.items():
        assert codes(export(folder, f"of-{folder}", "--dtype", "float32")) == {"no-tokenizer"}
        torch.testing.assert_close(logits(load(f"of-{folder}")), logits(model))


def test_the_last_releases_run_resumes_and_its_later_steps_are_what_is_exported(last_release):
    data = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}] * 8
    settings = dict(folder="lora", data=data, save_strategy="steps", max_steps=4)
    with tiny.warned() as warnings:
        run = tiny.train(tiny.with_lora(load("base", dtype=torch.float32)), FreezeTopN(1), resume=True, **settings)
    assert {int(state["step"]) for state in run.optimizer.state.values()} == {4} and "other-run" not in str(warnings)
    export("lora", "whole", "--dtype", "float32")
    torch.testing.assert_close(logits(load("whole")), logits(run.model))
