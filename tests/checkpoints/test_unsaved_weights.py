"""What trains is in the save, or the run stops before its first step."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.alarms import alarms, told
from hf_freeze import FreezeTopN, LintConfig, VerifyCheckpoints, verify_checkpoint
from hf_freeze.cli import main


def stop_of(run):
    (error,) = told(run.train)
    assert "error [lost-in-save]" in error and run.state.global_step == 0
    return error


def thawed_beside_lora(part):
    subject = tiny.with_lora(AutoModelForCausalLM.from_pretrained("base"))
    subject.get_base_model().get_submodule(part).requires_grad_(True)
    return subject


def reloaded(folder, **options):
    from peft import PeftModel

    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), folder, **options)


def assert_same_logits(subject, expected):
    ids = tiny.samples()[0]["input_ids"][None].to(tiny.DEVICE)
    torch.testing.assert_close(subject.to(tiny.DEVICE).eval()(ids).logits, expected.eval()(ids).logits)


@pytest.mark.parametrize(("part", "is_warned"), [("lm_head", False), ("model.norm", False), ("model.layers.3", True)])
@pytest.mark.parametrize("callback", [FreezeTopN(2), FreezeTopN(2, stream_weights=True), VerifyCheckpoints()])
def test_weights_thawed_beside_an_adapter_are_in_every_save(part, is_warned, callback):
    tiny.saved_model()
    saving = dict(save_strategy="steps", save_steps=2, **tiny.checkpointing("non-reentrant"))
    run = tiny.trainer(thawed_beside_lora(part), callback, **saving)
    assert alarms(lambda: (run.train(), run.save_model("final"))) == ({"lost-in-save"} if is_warned else set())
    run.model.save_pretrained("own")
    assert main(["export", "final", "served"]) == 0 and verify_checkpoint("own").findings == []
    for loaded in (reloaded("final"), reloaded("own"), AutoModelForCausalLM.from_pretrained("served")):
        assert_same_logits(loaded, run.model)
    with tiny.warned():
        resumed = tiny.train(thawed_beside_lora(part), callback, resume="out/checkpoint-2", **saving)
    tiny.assert_same_weights(resumed.model, run.model)


def test_such_an_adapter_can_be_trained_further():
    tiny.saved_model()
    tiny.train(thawed_beside_lora("model.norm"), FreezeTopN(2)).save_model("first")
    run = tiny.train(reloaded("first", is_trainable=True), FreezeTopN(2))
    run.save_model("second")
    assert_same_logits(reloaded("second"), run.model)


def test_one_that_a_callback_thaws_in_mid_run_is_saved_too():
    def thaw(model, optimizer, **_):
        optimizer.param_groups[0]["params"].append(model.get_base_model().model.norm.weight.requires_grad_())

    subject = tiny.with_lora(AutoModelForCausalLM.from_pretrained(tiny.saved_model()))
    run = tiny.train(subject, FreezeTopN(2), tiny.on("step_end", thaw, 1))
    run.save_model()
    assert_same_logits(reloaded("out"), run.model)


def test_beside_an_adapter_that_transformers_added_they_stop_the_run():
    from peft import LoraConfig

    def make(*callbacks, **settings):
        subject = tiny.model()
        subject.add_adapter(LoraConfig(target_modules=["q_proj"], **settings))
        if not settings:
            subject.lm_head.requires_grad_(True)
        return tiny.trainer(subject, FreezeTopN(2, lint=False), *callbacks)

    assert "modules_to_save=['lm_head']" in stop_of(make())
    assert not told(make(modules_to_save=["lm_head"], bias="all").train)
    assert not told(make(LintConfig(ignore=["lost-in-save"])).train)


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
