"""What a verdict rests on, what people's jobs have beside the usual, and the advice that goes with a plan."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import TrainingArguments

from helpers import card, data_files, jobs, tiny
from helpers.models import reported
from hf_freeze import FreezeError, FreezeTopN, plan_memory
from hf_freeze.cli import main
from hf_freeze.config.cards import CARDS, card_like, named_card
from hf_freeze.config.flag_names import HARMLESS, HARMLESS_WHEN_OFF, NAMES
from hf_freeze.config.parsing import parse_speed
from hf_freeze.config.trainer_arguments import DEFAULTS

MEDIUM = dict(hidden_size=1024, intermediate_size=8192, num_hidden_layers=10, dtype="bfloat16")
LORA = "--dtype bfloat16 --bf16 --lora_r 4 --lora_target_modules all-linear --per_device_train_batch_size 1"


@pytest.fixture(autouse=True)
def model():
    tiny.config(dtype="bfloat16").save_pretrained("m")


def plan(flags="", model="m", **changes):
    return plan_memory(model, args=flags, **{"seq_len": 64, "gpus": 1, "gpu_memory": "24GB", **changes})


def printed(capsys, words):
    main(["plan", *words.split()])
    return capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--never_heard_of 1", "--never_heard_of false", "--use_dora", "--lisa_n_layers 2"])
def test_a_key_that_is_not_known_to_be_harmless_leaves_no_verdict_and_is_named(flag, capsys):
    first_line = printed(capsys, f"m --seq_len 64 --gpu_memory 24GB {flag}").splitlines()[0]
    assert first_line.startswith("No verdict") and flag.split()[0] in first_line and "fit" not in first_line


def test_harmless_keys_and_those_that_are_turned_off_leave_the_verdict():
    assert not plan("--report_to none --wandb_project p --use_dora false --tp_size 1 --no_tf32").not_modelled


def test_no_key_is_both_harmless_and_not_and_few_of_trainers_are_in_no_list():
    known = HARMLESS | HARMLESS_WHEN_OFF | NAMES | DEFAULTS.keys()
    assert not HARMLESS & HARMLESS_WHEN_OFF
    fields = {name for name in TrainingArguments.__dataclass_fields__ if name[0] != "_"}
    assert len(fields - known) < (5 if tiny.V5 else 40), fields - known


@pytest.mark.card
@pytest.mark.parametrize("tied", [False, True])
def test_modules_that_are_saved_beside_an_adapter_take_what_they_take_on_the_card(tied):
    from peft import LoraConfig, get_peft_model

    subject = tiny.model(vocab_size=20_000, hidden_size=256, use_cache=False, tie_word_embeddings=tied)
    subject.config.save_pretrained("m")
    flags = "--dtype float32 --lora_r 4 --lora_target_modules q_proj --per_device_train_batch_size 2 --padded false"
    without, planned = (plan(flags + more, seq_len=10) for more in ("", " --modules_to_save embed_tokens,lm_head"))
    config = LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    subject = get_peft_model(subject, config)
    with card.measured() as usage:
        tiny.train(subject, FreezeTopN(0), max_steps=2)
    assert planned.trainable_parameters == subject.get_nb_trainable_parameters()[0] and not planned.not_modelled
    assert 3 * without.peak_tensor_bytes < planned.peak_tensor_bytes == pytest.approx(usage.peak, rel=0.1)


@pytest.mark.card
def test_an_evaluation_that_takes_more_than_a_step_is_counted_and_a_recipe_makes_its_batch_smaller():
    subject = tiny.model(vocab_size=20_000, use_cache=False)
    subject.config.save_pretrained("m")
    flags = "--dtype float32 --per_device_train_batch_size 2 --eval_strategy steps --per_device_eval_batch_size 32"
    planned = plan(flags, seq_len=10)
    with card.measured() as usage:
        tiny.train(subject, FreezeTopN(0), max_steps=1, per_device_eval_batch_size=32).evaluate(tiny.samples(32))
    assert planned.peak_tensor_bytes == pytest.approx(usage.peak, rel=0.1)
    too_large = plan(flags, seq_len=2048, gpu_memory="2GiB")
    assert not too_large.fits and "--per_device_eval_batch_size 1" in too_large.recipes[0].flags


def test_loras_dropout_takes_memory():
    tiny.config(**MEDIUM).save_pretrained("m")
    assert plan(f"{LORA} --lora_dropout 0.1").parts["activations"] > 1.05 * plan(LORA).parts["activations"]


@pytest.mark.parametrize(
    ("keys", "trains"),
    [
        (dict(freeze_trainable_layers=2, freeze_extra_modules="embed_tokens"), r"layers\.[23]\.|embed|model\.norm"),
        (dict(freeze_trainable_layers=9, freeze_extra_modules="lm_head"), r"layers|lm_head"),
        (dict(freeze_trainable_layers=3, freeze_trainable_modules="mlp"), r"layers\.[123]\.mlp"),
        (dict(freeze_trainable_layers=-1, freeze_extra_modules="norm,lm_head"), r"layers\.0\.|model\.norm|lm_head"),
    ],
)
def test_llama_factorys_freeze_mode_trains_what_its_keys_name(keys, trains):
    job = dict(model_name_or_path="m", finetuning_type="freeze", cutoff_len=64, **keys)
    Path("job.yaml").write_text(yaml.safe_dump(job))
    planned = jobs.plan("job.yaml", "--gpus", 1, "--gpu_memory", "24GB")
    expected = sum(weight.numel() for name, weight in tiny.model().named_parameters() if re.search(trains, name))
    assert (planned["trainable_parameters"], planned["not_modelled"]) == (expected, [])


def test_fsdp_shards_4_bit_weights_only_if_they_are_stored_as_floats_and_never_their_scales():
    tiny.config(**MEDIUM).save_pretrained("m")
    alone = plan(f"{LORA} --load_in_4bit").parts["frozen_weights"]
    as_bytes, as_floats = (
        plan(f"{LORA} --load_in_4bit --fsdp full_shard --bnb_4bit_quant_storage {storage}", gpus=4)
        for storage in ("uint8", "bfloat16")
    )
    assert as_bytes.parts["frozen_weights"] == pytest.approx(alone, rel=0.01) and not as_floats.not_modelled
    assert as_floats.parts["frozen_weights"] == pytest.approx(alone * (0.5 / 4 + 0.0625) / 0.5625, rel=0.01)
    assert as_floats.loading_bytes >= alone


@pytest.mark.slow
def test_32b_on_two_cards_gets_sharded_qlora_and_the_table_shows_the_batch_the_sharding_and_the_disk(capsys):
    words = f"{reported('qwen2.5-32b', dtype='bfloat16')} --gpus 2 --gpu_memory 4090 --seq_len 2048 --for trl"
    lines = printed(capsys, words).splitlines()
    assert lines[0].startswith("The best run that fits is") and "does not fit" in lines[1]
    assert re.search(r"What trains +Batch +Sharding +Each GPU +Host +Disk", str(lines))
    assert re.search(r"QLoRA on every layer +1 x 8 +FSDP", str(lines))
    assert re.search(r"streamed +1 x \d+ +none .* streaming has not run on a GPU", str(lines))


@pytest.mark.parametrize(
    ("flags", "copies"),
    [
        ("--deepspeed zero2", 8),
        ("--deepspeed zero2 --lora_r 4", 8),
        ("--deepspeed zero3", 1),
        ("--deepspeed zero3 --lora_r 4", 0),
        ("--fsdp full_shard --lora_r 4", 1),
        ("--lora_r 4", 0),
    ],
)
def test_the_host_needs_room_for_what_a_save_copies_to_it(flags, copies):
    tiny.config(hidden_size=2048, intermediate_size=32768, dtype="bfloat16").save_pretrained("m")
    planned = plan(f"--bf16 --dtype bfloat16 {flags}", gpus=8, gpu_memory="H100", host_memory="4GB")
    assert planned.host_bytes == pytest.approx(copies * 2 * planned.total_parameters, rel=0.01)
    assert planned.fits == (copies < 8) == ("At a save" not in str(planned.findings))


def test_a_near_miss_is_offered_a_length_that_fits_with_what_that_cuts():
    model = data_files.tiny_model("base", hidden_size=256, intermediate_size=2048)
    data = data_files.write_rows({"prompt": "p", "completion": "c" * length} for length in [98] * 90 + [998] * 10)
    words = [model, "--data", data, "--gpus", 1, "--per_device_train_batch_size", 8, "--seq_len"]
    needed = jobs.plan(*words, 1024, "--gpu_memory", "80GB")
    small = ["--gpu_memory", f"{needed['peak_tensor_bytes'] + needed['overhead_bytes'] - 1}b"]
    (offer,) = (item for item in jobs.plan(*words, 1024, *small)["findings"] if item["code"] == "shorter-length")
    length = int(re.search(r"of (\d+) tokens", offer["message"])[1])
    assert f"cuts 10.0% of them, and {10 * (1000 - length) / 19_000:.1%} of the tokens" in offer["message"]
    assert 512 < length < 1000 and not jobs.plan(*words, length, *small)["findings"]


def test_cards_are_known_as_people_and_drivers_name_them():
    names = {"3090": "3090", "RTX 3090 Ti": "3090-Ti", "rtx5090": "5090", "RTX A6000": "A6000", "b200": "B200"}
    for written, name in names.items():
        assert named_card(written) is CARDS[name]
    with pytest.raises(FreezeError, match="4060-Ti-16GB"):
        plan(gpu_memory="4060Ti")
    assert card_like(24 * 2**30, "NVIDIA GeForce RTX 3090 Ti").name == "3090-Ti"
    assert [plan(gpu_memory=size).card for size in ("12GB", "32GB", "3060")] == ["3060", "5090", "3060"]


def test_a_slower_disk_slows_a_run_that_waits_for_it():
    tiny.config(**MEDIUM).save_pretrained("m")
    flags = f"{LORA} --gradient_checkpointing --freeze_stream_weights"
    usual, slow = (plan(flags, gpu_memory="1GiB", host_memory="0.2GB", disk_speed=it) for it in (None, "500MB/s"))
    assert slow.step_seconds == pytest.approx(10 * usual.step_seconds, rel=0.2) and "disk" in slow.bottleneck
    assert [parse_speed(text, "") for text in ("3.5", "2GB", "1 GiB/s")] == [3.5e9, 2e9, 2**30]
    with pytest.raises(FreezeError, match="such as 500MB/s"):
        parse_speed("500", "")


def test_rates_follow_the_size_of_the_weights_or_without_them_the_config():
    def rate(deviation, has_weights):
        folder = f"{deviation}-{has_weights}"
        subject = tiny.model(initializer_range=deviation)
        (subject.to(torch.bfloat16) if has_weights else subject.config).save_pretrained(folder)
        recipes = jobs.plan(folder, "--seq_len", 8, "--gpu_memory", "24GB")["recipes"]
        return next(recipe["learning_rate"] for recipe in recipes if recipe["name"].startswith("LoRA"))

    assert [rate(0.02, True), rate(0.2, True), rate(0.2, False), rate(0.004, True)] == [3e-4, 1.5e-3, 6e-4, 1.5e-4]


def test_bf16_weights_under_fp16_autocast_are_traced():
    """As a recipe for a card without bf16 has them."""
    folder = tiny.saved_model()
    settings = dict(seq_len=64, gpu_memory="T4", dtype="bfloat16", fp16=True, lora_rank=4)
    assert plan_memory(folder, **settings).traced and plan_memory(folder, load_in_4bit=True, **settings).traced
