"""What an earlier release stored still opens. data/checkpoint-2 is a slim checkpoint that commit 281dfcf wrote."""

import shutil

import torch
from transformers import AutoModelForCausalLM, Trainer

from helpers import tiny
from hf_freeze import FreezeTrainingArguments, verify_checkpoint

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
