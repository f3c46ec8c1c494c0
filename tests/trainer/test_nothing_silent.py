"""A save is the model in memory, an old checkpoint outlives a failed one, and the run and the command agree."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from helpers import tiny
from helpers.damage import edit_json, rewrite, spoiling
from helpers.folders import SAVING, folders
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint
from hf_freeze.checkpoints.verifying import parallel_scanner

TRAINED, FROZEN = "model.layers.3.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize("key", [TRAINED, FROZEN])
@pytest.mark.parametrize("spoil", [lambda t: t * 1.001, lambda t: t.flip(0)], ids=["scaled", "reordered"])
def test_a_tensor_that_is_saved_otherwise_than_it_is_held_stops_the_run(key, spoil):
    subject = tiny.model()
    whole = subject.state_dict
    subject.state_dict = lambda *args, **kwargs: whole(*args, **kwargs) | {key: spoil(whole()[key])}
    with pytest.raises(FreezeError, match=f"not-as-in-memory.*{key}"):
        tiny.train(subject, FreezeTopN(2), **SAVING)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_slim_save_never_links_a_shard_whose_weights_have_been_reordered(kind):
    def reorder(model, **_):
        weight = [weight for weight in model.model.layers[0].parameters() if weight.ndim > 1][-1]
        weight.data = weight.data.flip(0)

    with tiny.warned():
        run = tiny.train(
            tiny.model(kind), FreezeTopN(2, slim_checkpoints=True), tiny.on("step_end", reorder, 3), **SAVING
        )
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6"), run.model)


@pytest.mark.parametrize("slim", [False, True])
def test_a_save_reads_each_tensor_once(slim, monkeypatch):
    read, scan = [], parallel_scanner.scan
    monkeypatch.setattr(parallel_scanner, "scan", lambda tensor, *rest: read.append(tensor.name) or scan(tensor, *rest))
    tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=slim), **SAVING)
    assert read.count(FROZEN) == read.count(TRAINED) == 3


def contents(folder="out/checkpoint-4"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def full_disk(_folder):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("slim", [False, True])
@pytest.mark.parametrize("damage", [full_disk, lambda folder: os.truncate(folder / "optimizer.pt", 99)])
def test_a_failed_save_leaves_the_checkpoint_that_it_was_to_replace(slim, damage):
    tiny.train(tiny.model(seed=5), FreezeTopN(2, slim_checkpoints=slim), **SAVING)
    old = contents()
    with pytest.raises((OSError, FreezeError)):
        tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=slim), kind=spoiling(4, damage), **SAVING)
    assert contents() == old and verify_checkpoint("out").verdict == "ok"


def test_a_sound_save_replaces_the_old_state_and_keeps_the_users_files():
    tiny.train(tiny.model(seed=5), FreezeTopN(2), **SAVING)
    Path("out/checkpoint-4/notes.txt").write_text("mine")
    tiny.train(tiny.model(), FreezeTopN(2), save_only_model=True, **SAVING)
    assert contents()["notes.txt"] == b"mine" and "optimizer.pt" not in contents()
    assert folders() == ["checkpoint-2", "checkpoint-4", "checkpoint-6"] and not verify_checkpoint("out").findings


DIES = """
import os, sys
from pathlib import Path
from helpers import tiny
from helpers.damage import spoiling
from hf_freeze import FreezeTopN
if sys.argv[1] == "False":
    Path.rename = lambda *_: open("/")  # as on a mount with no rename
dying = spoiling(4, lambda _: os.kill(os.getpid(), 9))
tiny.train(tiny.model(), FreezeTopN(2), kind=dying, max_steps=6, save_strategy="steps", save_steps=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_rename", [True, False])
@pytest.mark.slow
def test_a_killed_save_leaves_no_mixture_that_resumes(has_rename):
    tiny.train(tiny.model(seed=5), FreezeTopN(2), **{**SAVING, "max_steps": 4})
    old, found = contents(), []
    assert subprocess.run([sys.executable, "-c", DIES, str(has_rename)], capture_output=True).returncode == -9
    assert verify_checkpoint("out/checkpoint-4").verdict == "corrupt"
    assert not has_rename or contents("out/_replaced-checkpoint-4") == old
    with tiny.warned():
        look = tiny.on("train_begin", lambda **_: found.append(has_rename and contents() == old))
        resumed = tiny.train(tiny.model(), FreezeTopN(2), look, resume=True, **SAVING)
    tiny.assert_same_weights(resumed.model, tiny.train(tiny.model(), FreezeTopN(2), folder="whole", **SAVING).model)
    assert found == [has_rename]


def test_a_save_through_the_private_writer_is_checked():
    run = tiny.train(tiny.model(), FreezeTopN(2))
    state = {key: tensor.cpu() for key, tensor in run.model.state_dict().items()}
    run._save("sound", state_dict=dict(state))
    assert Path("sound/hf_freeze.json").exists()
    with pytest.raises(FreezeError, match="empty-tensor"):
        run._save("empty", state_dict=state | {TRAINED: torch.empty(0)})
    with tiny.warned() as warnings:
        run._save("part", state_dict={TRAINED: state[TRAINED]})
    assert "missing-keys" in warnings[0]
    Trainer(tiny.model(), tiny.arguments())._save("unasked")
    assert not Path("unasked/hf_freeze.json").exists()


def wider_head(subject):
    subject.lm_head = torch.nn.Sequential(torch.nn.Linear(32, 32), subject.lm_head)


def fewer_layers(subject):
    del subject.model.layers[3]


@pytest.mark.parametrize("surgery", [wider_head, fewer_layers])
def test_a_run_says_what_the_command_will_say_of_a_model_that_its_config_does_not_describe(surgery):
    surgery(subject := tiny.model())
    with tiny.warned() as warnings:
        tiny.train(subject, FreezeTopN(2), **SAVING)
    errors = [finding for finding in verify_checkpoint("out/checkpoint-2").findings if finding.severity == "error"]
    assert errors and all(any(finding.message in text for text in warnings) for finding in errors)


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: key.removeprefix("base_model.model."),
        lambda key: f"base_model.model.{key}",
        lambda key: f"module.{key}",
    ],
)
@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_verify_finds_adapter_keys_that_load_as_nothing(rename):
    from peft import PeftModel

    tiny.with_lora(tiny.model()).save_pretrained("m")
    assert not verify_checkpoint("m").findings
    rewrite(lambda tensors: {rename(key): tensor for key, tensor in tensors.items()}, "m/adapter_model.safetensors")
    stored = torch.cat([w.flatten() for w in tiny.with_lora(tiny.model()).parameters() if w.requires_grad])
    loaded = PeftModel.from_pretrained(tiny.model(), "m", is_trainable=True, torch_device="cpu")
    assert not torch.equal(stored, torch.cat([w.flatten() for w in loaded.parameters() if w.requires_grad]))
    assert verify_checkpoint("m").verdict == "corrupt"


def test_verify_finds_a_quantization_config_over_plain_weights():
    tiny.saved_model("m")
    edit_json("m/config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert tiny.codes(verify_checkpoint("m").findings) == {"not-quantized"}


@pytest.mark.parametrize(("peak", "severities"), [(900, []), (5e4, ["warning"]), (1e12, ["error"])])
def test_verify_finds_absurd_magnitudes_with_no_base(peak, severities):
    tiny.saved_model("m")
    rewrite(lambda tensors: tensors | {TRAINED: tensors[TRAINED] / tensors[TRAINED].max() * peak})
    assert [finding.severity for finding in verify_checkpoint("m").findings] == severities


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_verify_names_the_tensors_of_the_base_that_a_save_has_lost(kind):
    tiny.saved_model("m", kind)
    rewrite(lambda tensors: tensors | {"mtp.fc.weight": torch.ones(4, 4), "model.rotary_emb.inv_freq": torch.ones(4)})
    tuned = AutoModelForCausalLM.from_pretrained("m")
    tuned.lm_head.weight.data += 0.01
    tuned.save_pretrained("tuned")
    (finding,) = verify_checkpoint("tuned", base="m").findings
    assert finding.code == "lost-tensors" and "1 tensor(s) (mtp.fc.weight)" in finding.message


@pytest.mark.parametrize(
    ("n", "tied", "warns"), [(4, False, True), (1.0, True, True), (1.0, False, False), (3, True, False)]
)
def test_a_count_that_leaves_no_layer_to_train_is_warned(n, tied, warns):
    with tiny.warned() as warnings:
        tiny.train(tiny.model(tie_word_embeddings=tied), FreezeTopN(n), max_steps=1)
    assert any("[no-layer-trains]" in warning for warning in warnings) == warns


def test_a_resume_without_untie_head_names_it():
    saving = dict(save_strategy="steps", save_steps=2)
    tiny.train(tiny.model(tie_word_embeddings=True), FreezeTopN(2, untie_head=True), **saving)
    with pytest.raises(FreezeError, match="untie_head"):
        tiny.train(tiny.model(tie_word_embeddings=True), FreezeTopN(2), resume="out/checkpoint-2", **saving)
