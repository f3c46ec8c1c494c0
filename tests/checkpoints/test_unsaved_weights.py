"""What trains is in the save, or the run stops before its first step."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.alarms import told
from hf_freeze import FreezeTopN, LintConfig, VerifyCheckpoints, verify_checkpoint


def stop_of(run):
    (error,) = told(run.train)
    assert "error [lost-in-save]" in error and run.state.global_step == 0
    return error


@pytest.mark.parametrize("callback", [FreezeTopN(2), FreezeTopN(2, lint=False), VerifyCheckpoints()])
def test_weights_thawed_by_hand_on_a_lora_model(callback):
    subject = tiny.with_lora(tiny.model())
    subject.lm_head.requires_grad_(True)
    assert "modules_to_save=['lm_head']" in stop_of(tiny.trainer(subject, callback))
    assert not told(tiny.trainer(subject, callback, LintConfig(ignore=["lost-in-save"])).train)


def test_what_peft_saves_beside_the_adapter_stops_nothing():
    from peft import PeftModel

    def resized():
        base = AutoModelForCausalLM.from_pretrained(folder)
        base.resize_token_embeddings(tiny.VOCAB + 1)
        return base

    saving_more = tiny.with_lora(tiny.model("qwen2"), modules_to_save=["lm_head"], bias="all")
    assert not told(tiny.trainer(saving_more, FreezeTopN(2)).train)
    folder = tiny.saved_model()
    subject = tiny.with_lora(resized())
    subject.lm_head.requires_grad_(True)
    run = tiny.trainer(subject, FreezeTopN(2))
    assert not told(run.train)
    run.save_model()
    tiny.assert_same_weights(PeftModel.from_pretrained(resized(), "out"), subject)


def test_a_head_untied_by_hand_under_a_config_that_says_tied(capsys):
    subject = tiny.model(tie_word_embeddings=True)
    subject.lm_head.weight = torch.nn.Parameter(subject.lm_head.weight.detach().clone())
    assert not told(lambda: tiny.train(subject, FreezeTopN(2)).save_model())
    assert "tie_word_embeddings" in capsys.readouterr().err and verify_checkpoint("out").findings == []
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out"), subject)


def test_trainable_layers_that_a_device_map_offloaded():
    home = 0 if tiny.GPU else "cpu"
    places = {name: home for name in ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")}
    places |= {f"model.layers.{index}": "disk" if index in (0, 3) else home for index in range(4)}
    subject = AutoModelForCausalLM.from_pretrained(tiny.saved_model(), device_map=places, offload_folder="offload")
    assert "offloaded 9 trainable tensors (model.layers.3." in stop_of(tiny.trainer(subject, FreezeTopN(2)))
