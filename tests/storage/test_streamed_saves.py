"""A streamed model saves what a resident one does, and neither a save nor a kill harms the files that it reads."""

import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from helpers import architectures, tiny, two_ranks
from helpers.batches import ragged
from helpers.damage import flip_a_bit
from helpers.streaming import RUN, assert_identical, loader, slow_link, streamed, streamer_of, train
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint
from hf_freeze.checkpoints.files.key_map import KeyMap
from hf_freeze.checkpoints.files.shard_writer import ShardWriter
from hf_freeze.checkpoints.saving.staged_save import StagedSave, WeightFiles
from hf_freeze.storage import streamed_saves

FROZEN = "model.layers.1.mlp.up_proj.weight"
SAVING = dict(save_strategy="steps", save_steps=5)


@pytest.mark.parametrize(
    ("kind", "slim", "pins"),
    [("llama", False, False), ("llama", True, True), ("mixtral", False, True), ("mixtral", True, False)],
)
def test_saves_resume_and_the_best_model(kind, slim, pins, monkeypatch):
    monkeypatch.setattr(streamed_saves, "_SMALLEST_SHARD", 1)
    slow_link(monkeypatch, pins, delay=0)
    load = loader(kind, tie_word_embeddings=kind == "mixtral")
    best = dict(eval_data=ragged(4), eval_strategy="steps", eval_steps=5, load_best_model_at_end=True, **SAVING)
    best |= dict(metric_for_best_model="loss", greater_is_better=True)
    reference = train(load(), FreezeTopN(4), folder="plain", **best)
    run = train(load(), streamed(slim_checkpoints=slim), **best)
    run.save_model()
    assert_identical(run, reference)
    assert verify_checkpoint("out", base="base").findings == []
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out"), reference.model)
    assert len(list(Path("out").glob("*.safetensors"))) >= 4
    resumed = train(load(), streamed(slim_checkpoints=slim), resume="out/checkpoint-5", folder="again")
    tiny.assert_same_weights(resumed.model, AutoModelForCausalLM.from_pretrained("plain/checkpoint-10"))


def test_a_resume_leaves_frozen_weights_in_their_file():
    load = loader(intermediate_size=512)
    train(load(), streamed(), **SAVING)
    subject = train(load(), streamed(), resume="out/checkpoint-5").model
    assert tiny.GPU or streamer_of(subject).sources.is_unedited(subject.get_parameter(FROZEN), slice(8192, -8192))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.smoke
def test_saving_over_the_source_folder_damages_nothing(lora):
    load, wrap = loader(), tiny.with_lora if lora else lambda subject: subject
    settings = tiny.checkpointing("default")
    reference, original = train(wrap(load()), FreezeTopN(4), **settings), tiny.weights(load())
    expected = tiny.weights(reference.model), reference.evaluate(ragged(4))["eval_loss"]
    run = train(wrap(load()), streamed(), **settings)
    with tiny.warned():
        run.save_model("base")
    assert run.evaluate(ragged(4))["eval_loss"] == expected[1] and not list(Path("base").glob("_*"))
    tiny.assert_same_weights(run.model, expected[0])
    Path("base/adapter_config.json").unlink(missing_ok=True)
    tiny.assert_same_weights(load(), original if lora else expected[0])


@pytest.mark.parametrize("folder", ["base", "other"])
@pytest.mark.parametrize("variant", [None, "tuned"])
def test_a_save_in_shards_replaces_a_single_file_of_its_own_name_and_no_other(folder, variant, monkeypatch):
    monkeypatch.setattr(streamed_saves, "_SMALLEST_SHARD", 1)
    slow_link(monkeypatch, pins=folder == "base" and not variant, delay=0)
    subject = train(loader(tie_word_embeddings=True)(), streamed(), max_steps=2).model
    if folder == "other":
        tiny.model().save_pretrained(folder, variant=variant)
    bystanders = [Path(folder, name) for name in ("model.safetensors.bak", "model.fp16.safetensors", "model_v1.bin")]
    for path in bystanders:
        path.touch()
    subject.save_pretrained(folder, variant=variant)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained(folder, variant=variant), subject)
    assert all(path.exists() for path in bystanders)
    assert Path("base/model.safetensors").exists() == (folder != "base" or variant is not None)


@pytest.mark.parametrize(
    "change", [lambda path: flip_a_bit(path, FROZEN), lambda path: os.truncate(path, path.stat().st_size - 8)]
)
def test_a_source_file_that_changes_is_an_error(change, monkeypatch):
    slow_link(monkeypatch, delay=0)
    with pytest.raises(FreezeError, match="model.safetensors has changed since the model was loaded"):
        train(loader()(), streamed(), tiny.on("step_end", lambda **_: change(Path("base/model.safetensors")), 3))


def test_deleting_the_source_file_does_no_harm():
    load = loader()
    reference = train(load(), FreezeTopN(4))
    assert_identical(
        train(load(), streamed(), tiny.on("step_end", lambda **_: os.unlink("base/model.safetensors"), 1)), reference
    )


def touch(**_):
    os.utime("base/model.safetensors", ns=(0, os.stat("base/model.safetensors").st_mtime_ns + 10**9))


@pytest.mark.parametrize("pins", [False, True])
def test_touching_the_source_file_changes_nothing_and_a_later_edit_is_still_noticed(pins, monkeypatch):
    load = loader()
    slow_link(monkeypatch, pins, delay=0)
    with tiny.warned() as warnings:
        run = train(load(), streamed(verify=False), tiny.on("step_end", touch))
    assert_identical(run, train(load(), FreezeTopN(4)))
    assert not warnings
    flip_a_bit(Path("base/model.safetensors"), "model.embed_tokens.weight")
    with pytest.raises(FreezeError, match="has changed"):
        run.evaluate(ragged(2))


def test_a_touch_before_the_weights_were_first_read_cannot_be_judged_and_is_a_warning():
    run = tiny.trainer(loader()(), streamed(), **RUN)
    touch()
    with tiny.warned() as warnings:
        assert run.train().global_step == 10
    assert len(warnings) == 1 and "[source-touched]" in warnings[0]


def tensors_in(folder):
    return {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}


def assert_saves_as_a_resident_model(subject, freezing, **options):
    """Every shard holds one tensor, so a shard ends inside every group that a conversion joins."""
    subject.save_pretrained("resident")
    tiny.trainer(subject, freezing)
    assert streamer_of(subject)
    subject.save_pretrained("streamed", **{"max_shard_size": 1, **options})
    torch.testing.assert_close(tensors_in("streamed"), tensors_in("resident"), rtol=0, atol=0)


@pytest.mark.skipif(not tiny.V5, reason="transformers 4 joins no weights on saving")
@pytest.mark.parametrize("keep", [(), ("k_proj",)], ids=["all streamed", "one part on the device"])
@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
def test_weights_that_are_one_tensor_on_disk_are_saved_whole(keep, device_map):
    sizes = dict(head_dim=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    subject = AutoModelForCausalLM.from_pretrained(tiny.saved_model(kind="sarvam_moe", **sizes))
    subject.hf_device_map = device_map or {}
    assert_saves_as_a_resident_model(subject, streamed(3, keep=keep))
    torch.testing.assert_close(tensors_in("streamed"), tensors_in("base"), rtol=0, atol=0)


@pytest.mark.skipif(not tiny.V5, reason="transformers 4 joins no weights on saving")
def test_a_save_holds_the_converted_weights_of_one_layer_at_a_time(monkeypatch):
    def convert(keys, state):
        converted = real_convert(keys, state)
        real = (tensor for key, tensor in converted.items() if "query_key_value" in key and not tensor.is_meta)
        made.extend(map(weakref.ref, real))
        alive.append(sum(reference() is not None for reference in made))
        return converted

    sizes = dict(head_dim=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    subject = AutoModelForCausalLM.from_pretrained(tiny.saved_model(kind="sarvam_moe", **sizes))
    tiny.trainer(subject, streamed(3))
    real_convert, made, alive = KeyMap.to_disk, [], []
    monkeypatch.setattr(KeyMap, "to_disk", convert)
    subject.save_pretrained("streamed")
    assert len(made) == 4 and max(alive) == 1


def is_converted_on_saving(model):
    if not tiny.V5:
        return bool(model._checkpoint_conversion_mapping)
    from transformers.conversion_mapping import get_model_conversion_mapping

    return bool(get_model_conversion_mapping(model, add_legacy=False))


@pytest.mark.slow
def test_every_architecture_that_is_converted_on_saving_saves_as_a_resident_model():
    wrong, unbuilt, total = {}, [], 0
    for name, full_size in architectures.on_meta_device("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"):
        if not is_converted_on_saving(full_size):
            continue
        total += 1
        if (subject := architectures.tiny_version(full_size)) is None:
            unbuilt.append(name)
            continue
        # It has two lists of layers, and we ask which is meant.
        freezing = streamed(-1, layers_path="model.L_module.layers" if name.startswith("hrm_text") else None)
        try:
            assert_saves_as_a_resident_model(subject, freezing, max_shard_size=subject.num_parameters() // 50)
        except Exception as error:
            wrong[name] = repr(error)[:300]
        for folder in ("resident", "streamed"):
            shutil.rmtree(folder, ignore_errors=True)
    print(f"{total} are converted on saving; not built small: {unbuilt}")
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert total > 20 and len(unbuilt) <= 0.05 * total


def test_an_adapter_from_add_adapter_is_one_file_however_large(monkeypatch):
    from peft import LoraConfig

    monkeypatch.setattr(streamed_saves, "_SMALLEST_SHARD", 1)
    load = loader()
    subject = load()
    subject.add_adapter(LoraConfig(r=512, target_modules=["q_proj"], init_lora_weights=False))
    assert_saves_as_a_resident_model(subject, streamed(), max_shard_size="5GB")
    subject.save_pretrained("out")
    assert [path.name for path in Path("out").glob("*.safetensors*")] == ["adapter_model.safetensors"]
    reloaded = load()
    reloaded.load_adapter("out")
    tiny.assert_same_weights(reloaded, subject)


def killed_at_change(number, shard_size):
    """Save an edited model over the folder that it is read from, and die just before the n-th change to a file."""
    subject = AutoModelForCausalLM.from_pretrained("folder")
    tiny.trainer(subject, streamed(), use_cpu=True)
    for weight in subject.parameters():
        weight.data.add_(1)
    changes = iter(range(number))

    def count(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.rename", "os.remove", "os.link")) and next(changes, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    subject.save_pretrained("folder", max_shard_size=shard_size)


ONE_FILE, TWO_SHARDS, THREE_SHARDS = 10**9, 120_000, 80_000


@pytest.mark.cpu  # it is about files, and forks
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (ONE_FILE, ONE_FILE),
        (ONE_FILE, TWO_SHARDS),
        (TWO_SHARDS, ONE_FILE),
        (THREE_SHARDS, TWO_SHARDS),
        (TWO_SHARDS,) * 2,
    ],
)
@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_save_leaves_the_old_model_or_the_new(before, after):
    old = tiny.model(num_hidden_layers=6)
    seen, number = [], 0
    while True:
        shutil.rmtree("folder", ignore_errors=True)
        old.save_pretrained("folder", max_shard_size=before)
        process = two_ranks.fork(run_in, os.getcwd(), killed_at_change, number, after)
        process.join()
        loaded = tiny.weights(AutoModelForCausalLM.from_pretrained("folder"))
        (added,) = {round((loaded[name] - weight).mean().item()) for name, weight in tiny.weights(old).items()}
        seen.append(added)
        if process.exitcode != -signal.SIGKILL:
            break
        number += 1
    assert process.exitcode == 0 and seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1)
    old.save_pretrained("fresh", max_shard_size=after)
    assert sorted(os.listdir("folder")) == sorted(os.listdir("fresh"))


def run_in(directory, job, *arguments):
    os.chdir(directory)
    job(*arguments)


@pytest.mark.parametrize("refused", [["link"], ["link", "rename", "replace"]], ids=["no links", "no renames"])
def test_a_save_over_shards_of_the_same_names_works_on_a_simple_disk(refused, monkeypatch):
    def refuse(*_, **__):
        raise OSError("not supported")

    tiny.model(num_hidden_layers=6).save_pretrained("base", max_shard_size=TWO_SHARDS)
    subject = train(AutoModelForCausalLM.from_pretrained("base"), streamed(), max_steps=1).model
    for name in refused:
        monkeypatch.setattr(os, name, refuse)
    for _ in range(3):
        subject.lm_head.weight.data.add_(1)
        subject.save_pretrained("base", max_shard_size=TWO_SHARDS)
        tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("base"), subject)
        assert len(list(Path("base").glob("*.safetensors"))) == 2 and not list(Path("base").glob("_*"))


def test_a_save_that_fails_leaves_the_folder_as_it_was(monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    subject = train(loader()(), streamed(), max_steps=1).model
    before = {path: path.read_bytes() for path in Path("base").iterdir()}
    monkeypatch.setattr(ShardWriter, "write", full)
    with pytest.raises(OSError, match="No space"):
        subject.save_pretrained("base")
    assert {path: path.read_bytes() for path in Path("base").iterdir()} == before


def test_a_push_that_fails_keeps_the_save(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    subject = train(loader()(), streamed(), max_steps=1).model
    monkeypatch.setattr(type(subject), "_upload_modified_files", offline)
    monkeypatch.setattr(type(subject), "_create_repo", lambda _, name, **__: name, raising=False)
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda _, name, **__: SimpleNamespace(repo_id=name))
    monkeypatch.setattr("transformers.modeling_utils.create_and_tag_model_card", lambda *_, **__: ModelCard(""))
    with pytest.raises(ConnectionError):
        subject.save_pretrained("base", push_to_hub=True)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("base"), subject)


def test_a_model_whose_save_pretrained_takes_any_arguments():
    class Overriding(tiny.transformers.LlamaForCausalLM):
        def save_pretrained(self, *args, **kwargs):
            super().save_pretrained(*args, **kwargs)

    subject = train(Overriding.from_pretrained(tiny.saved_model()), streamed(2), **SAVING).model
    subject.save_pretrained(save_directory="base", max_shard_size=TWO_SHARDS)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("base"), subject)


@pytest.mark.parametrize("seed", range(0, 30, 3))
def test_two_ranks_may_move_the_same_model_in_at_once(seed, monkeypatch):
    """Each rank is a thread that pauses before each change to a file, so that their steps mix."""
    names, chance = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)], random.Random(seed)

    def write(folder, text):
        folder.mkdir(exist_ok=True)
        for name in names:
            (folder / name).write_text(text)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in names}}))

    def after_a_pause(change):
        def paused(*args, **kwargs):
            time.sleep(chance.random() / 500)
            return change(*args, **kwargs)

        return paused

    def save(rank):
        threading.current_thread().name = str(rank)
        time.sleep(rank * seed / 3000)
        with StagedSave(Path("folder"), WeightFiles(True, None)) as staging:
            write(staging, "new")

    write(Path("folder"), "old")
    monkeypatch.setattr("hf_freeze.engines.ranks.rank", lambda: int(threading.current_thread().name))
    for change in ("link", "replace", "unlink"):
        monkeypatch.setattr(os, change, after_a_pause(getattr(os, change)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(2)))
    assert list(json.loads(Path("folder/model.safetensors.index.json").read_text())["weight_map"].values()) == names
    assert [path.read_text() for path in Path("folder").glob("*.safetensors")] == ["new"] * 3
