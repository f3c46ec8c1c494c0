"""A save whose weights are sound and that would not serve is told, by verify and after a run. Its fix cures it."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from helpers import checkpoints_to_convert, tiny
from helpers.alarms import alarms, told
from helpers.damage import edit_json
from hf_freeze import FreezeTopN, LintConfig, verify_checkpoint

TEMPLATE = "{{ messages[0].content }}"


@pytest.fixture(autouse=True)
def base(isolated):
    """A base model that has a chat template, and stops at two tokens."""
    subject, words = tiny.model(), tiny.byte_tokenizer()
    subject.generation_config.eos_token_id, words.chat_template = [2, 7], TEMPLATE
    subject.save_pretrained("base")
    words.save_pretrained("base")


def load():
    return AutoModelForCausalLM.from_pretrained("base")


def save_merged():
    shutil.copytree("base", "m", dirs_exist_ok=True)
    tiny.with_lora(load()).merge_and_unload().save_pretrained("m")


def found():
    report = verify_checkpoint("m", base="base")
    assert report.verdict == "ok"
    return {finding.code for finding in report.findings if finding.severity != "note"}


def test_a_merged_model_beside_its_adapter():
    tiny.with_lora(load()).save_pretrained("m")
    save_merged()
    assert found() == {"stale-file"}
    Path("m/adapter").mkdir()
    for path in Path("m").glob("adapter_*"):
        shutil.move(path, "m/adapter")
    assert not found()


def test_a_lost_template():
    save_merged()
    Path("m/chat_template.jinja").unlink()
    assert found() == {"lost-template"}
    shutil.copy("base/chat_template.jinja", "m")
    assert not found()
    Path("m/chat_template.jinja").unlink()
    edit_json("m/tokenizer_config.json", chat_template=TEMPLATE)  # where older releases keep it
    assert not found()


@pytest.mark.parametrize(("kept", "advised"), [(2, [2, 7]), ([7], [2, 7]), ([9], [2, 9])])
def test_a_lost_stop_token(kept, advised):
    save_merged()
    edit_json("m/generation_config.json", eos_token_id=kept)
    (finding,) = verify_checkpoint("m", base="base").findings
    assert finding.code == "lost-stop-token" and str(advised) in finding.fix
    edit_json("m/generation_config.json", eos_token_id=advised)
    assert not found()


def test_an_adapter_that_will_not_load_on_its_base():
    from peft import PeftModel

    resized = load()
    resized.resize_token_embeddings(tiny.VOCAB + 8)
    tiny.with_lora(resized, modules_to_save=["embed_tokens", "lm_head"]).save_pretrained("m")
    assert found() == {"adapter-misfit"}
    with pytest.raises(RuntimeError, match="size mismatch"):
        PeftModel.from_pretrained(load(), "m")
    resized = load()
    resized.resize_token_embeddings(tiny.VOCAB + 8)
    resized.save_pretrained("base")
    assert PeftModel.from_pretrained(load(), "m") and not found()


def test_an_adapter_of_another_base():
    tiny.with_lora(tiny.model(hidden_size=64)).save_pretrained("m")
    assert found() == {"adapter-misfit"}


def test_a_model_or_an_adapter_that_equals_its_base():
    from peft import LoraConfig, get_peft_model

    tiny.with_lora(load()).unload().save_pretrained("m")
    assert found() == {"equals-base"}
    save_merged()
    assert not found() and not verify_checkpoint("base", base="base").findings
    shutil.rmtree("m")
    get_peft_model(load(), LoraConfig(target_modules=["q_proj"])).save_pretrained("m")
    assert found() == {"equals-base"}
    tiny.with_lora(load()).save_pretrained("m")
    assert not found()


@pytest.mark.parametrize("value", [None, 3, "x", [], [None], [{}], {"a": 1}, {"1": 2}, {"content": 5}])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("tokenizer_config.json", "eos_token"),
        ("tokenizer_config.json", "added_tokens_decoder"),
        ("tokenizer.json", "added_tokens"),
        ("generation_config.json", "eos_token_id"),
    ],
)
def test_an_odd_value_in_a_saves_json_is_no_crash(name, key, value):
    shutil.copytree("base", "m")
    Path("m", name).write_text(json.dumps({**json.loads(Path("m", name).read_text()), key: value}))
    assert verify_checkpoint("m").verdict == "ok"


def trained_and_saved(subject, *callbacks, words=None, **changes):
    def run_all():
        run = tiny.trainer(subject, FreezeTopN(0), *callbacks, **changes)
        run.processing_class = words
        run.train()
        run.save_model("final")

    return run_all


def test_a_run_checks_its_final_save_against_the_model_that_it_loaded():
    assert alarms(trained_and_saved(load(), words=tiny.byte_tokenizer())) == {"lost-template"}
    assert not told(trained_and_saved(load(), LintConfig(ignore="lost-template"), words=tiny.byte_tokenizer()))
    shutil.rmtree("final")
    assert not told(trained_and_saved(load()))

    resized = load()
    resized.resize_token_embeddings(tiny.VOCAB + 8)
    with_rows = tiny.with_lora(resized, modules_to_save=["embed_tokens", "lm_head"])
    shutil.rmtree("final")
    assert alarms(trained_and_saved(with_rows)) == {"adapter-misfit"}


def test_a_run_that_changed_nothing_is_told():
    assert "equals-base" in alarms(trained_and_saved(load(), max_steps=1, warmup_steps=1))
    assert not told(trained_and_saved(load(), max_steps=1))


@pytest.mark.skipif(not tiny.V5, reason="transformers 4 does not unpack")
@pytest.mark.parametrize("form", ["fp8", "gpt_oss"])
def test_a_model_that_was_unpacked_has_lost_nothing_of_its_base(form):
    checkpoints_to_convert.saved(form)(lazily=False).save_pretrained("m", save_original_format=False)
    assert "lost-tensors" not in tiny.codes(verify_checkpoint("m", base="base").findings)
