"""What trains and would not be in the save is said at the start."""

import torch
from transformers import AutoModelForCausalLM

from helpers import tiny
from hf_freeze import FreezeTopN, verify_checkpoint


def test_weights_thawed_by_hand_on_a_lora_model():
    def warnings_of(subject):
        with tiny.warned() as warnings:
            tiny.train(subject, FreezeTopN(2))
        return warnings

    subject = tiny.with_lora(tiny.model())
    subject.lm_head.requires_grad_(True)
    assert "modules_to_save=['lm_head']" in warnings_of(subject)[0]
    assert not warnings_of(tiny.with_lora(tiny.model("qwen2"), modules_to_save=["lm_head"], bias="all"))


def test_a_head_untied_by_hand_under_a_config_that_says_tied():
    subject = tiny.model(tie_word_embeddings=True)
    subject.lm_head.weight = torch.nn.Parameter(subject.lm_head.weight.detach().clone())
    with tiny.warned() as warnings:
        tiny.train(subject, FreezeTopN(2)).save_model()
    assert len(warnings) == 1 and "tie_word_embeddings" in warnings[0] and verify_checkpoint("out").findings == []
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out"), subject)


def test_trainable_layers_that_a_device_map_offloaded():
    home = 0 if tiny.GPU else "cpu"
    places = {name: home for name in ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")}
    places |= {f"model.layers.{index}": "disk" if index in (0, 3) else home for index in range(4)}
    subject = AutoModelForCausalLM.from_pretrained(tiny.saved_model(), device_map=places, offload_folder="offload")
    with tiny.warned() as warnings:
        tiny.train(subject, FreezeTopN(2), optim="adamw_torch")
    assert "offloaded 9 trainable tensors (model.layers.3." in warnings[0]
