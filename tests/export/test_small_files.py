"""Beside the weights are the base's own files, with only what the run changed, and nothing of the user's."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from helpers import families, tiny
from helpers.exports import codes, edit_json, export, load, logits, saved_base
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint
from hf_freeze.text import holds_local_path

pytest.importorskip("peft")
SMALL_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "tokenizer.model")


def read(path):
    return json.loads(Path(path).read_text())


def write_without(path, *keys, **changes):
    Path(path).write_text(json.dumps({key: value for key, value in read(path).items() if key not in keys} | changes))


def published_by_4(folder="base"):
    """A base whose files are spelled as those on the Hub are."""
    saved_base(folder, initializer_range=0.2)
    write_without(
        f"{folder}/config.json", "rope_parameters", "dtype", rope_theta=5e5, rope_scaling=None, torch_dtype="float32"
    )
    template = Path(folder, "chat_template.jinja")
    old = dict(
        tokenizer_class="PreTrainedTokenizerFast", additional_special_tokens=["~"], chat_template=template.read_text()
    )
    write_without(f"{folder}/tokenizer_config.json", "backend", **old)
    template.unlink()
    Path(folder, "tokenizer.model").write_bytes(b"pieces")
    return folder


def tuned(model, tokenizer=None, lora=False, **changes):
    run = tiny.trainer(tiny.with_lora(model) if lora else model, FreezeTopN(2, lint=False), **changes)
    run.processing_class = tokenizer or AutoTokenizer.from_pretrained("base")
    run.train()
    with tiny.warned():
        run.save_model()
    return run.model


def differing_files():
    return {name for name in SMALL_FILES if Path("whole", name).read_bytes() != Path("base", name).read_bytes()}


def changes_in(name):
    before, after = read(f"base/{name}"), read(f"whole/{name}")
    return {key: after.get(key) for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


@pytest.mark.smoke
@pytest.mark.parametrize("lora", [False, True])
def test_what_the_run_left_alone_is_the_bases_byte_for_byte(lora):
    tuned(load(published_by_4()), lora=lora)
    assert codes(export("out", "whole")) == set() and differing_files() == set()
    assert not Path("whole/chat_template.jinja").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_a_changed_rope_is_written_in_the_bases_spelling(lora):
    scaling = dict(rope_type="linear", factor=4.0)
    change = (
        dict(rope_parameters=scaling | {"rope_theta": 2e6}) if tiny.V5 else dict(rope_scaling=scaling, rope_theta=2e6)
    )
    model = tuned(load(published_by_4(), **change), lora=lora)
    export("out", "whole")
    assert changes_in("config.json") == dict(rope_scaling=scaling, rope_theta=2e6)
    torch.testing.assert_close(logits(load("whole")), logits(model))
    with pytest.raises(FreezeError, match="another rope_"):
        export("out", "shared", "--changes_only")


def test_with_no_base_the_files_are_ones_that_transformers_4_reads_too():
    tuned(load(published_by_4()))
    shutil.rmtree("base")
    export("out", "whole")
    assert read("whole/config.json")["rope_theta"] == 5e5
    assert read("whole/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_a_changed_tokenizer_is_the_bases_with_those_changes():
    tokenizer = AutoTokenizer.from_pretrained(published_by_4())
    tokenizer.pad_token, tokenizer.chat_template = "</s>", "new"
    tuned(load("base"), tokenizer)
    export("out", "whole")
    assert changes_in("tokenizer_config.json") == dict(pad_token="</s>", chat_template="new")
    assert differing_files() == {"config.json", "generation_config.json", "tokenizer_config.json"}

    tokenizer.add_tokens(["<a>"])
    tuned(load("base"), tokenizer)
    export("out", "more")
    assert families.ids_of(AutoTokenizer.from_pretrained("more")) == families.ids_of(tokenizer)
    assert AutoTokenizer.from_pretrained("more")("<a>")["input_ids"] == [95] and Path("more/tokenizer.model").exists()


def test_an_end_token_that_the_run_adds_is_in_the_settings_from_which_4_rebuilds_the_pipeline():
    tokenizer = AutoTokenizer.from_pretrained(published_by_4())
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    tuned(load("base"), tokenizer)
    export("out", "whole")
    assert changes_in("tokenizer_config.json") == {"add_eos_token": True}
    assert AutoTokenizer.from_pretrained("whole")("a")["input_ids"] == tokenizer("a")["input_ids"]


@pytest.mark.parametrize(
    ("text", "is_local"),
    [
        *((text, True) for text in ["/mnt/data", "at `/home/me/x.csv`", "base_model: ~/models", "C:\\Users\\me"]),
        *((text, False) for text in ["https://a.org/b/c", "org/model", "and/or a/b/c", "</s>", "localhost:80/v1/chat"]),
    ],
)
def test_what_is_a_local_path(text, is_local):
    assert holds_local_path(text) == is_local


def test_another_vocabulary_gets_none_of_the_bases_files():
    published_by_4()
    tiny.byte_tokenizer().save_pretrained("other")
    pipeline = read("other/tokenizer.json")
    pipeline["model"]["vocab"] |= {"a": pipeline["model"]["vocab"]["b"], "b": pipeline["model"]["vocab"]["a"]}
    Path("other/tokenizer.json").write_text(json.dumps(pipeline))
    other = AutoTokenizer.from_pretrained("other")
    tuned(load("base"), other)
    export("out", "whole")
    assert AutoTokenizer.from_pretrained("whole")("ab") == other("ab") and not Path("whole/tokenizer.model").exists()


def test_an_adapter_keeps_the_generation_settings_of_its_run():
    model = load(published_by_4())
    model.generation_config.max_new_tokens = 7
    tuned(model, lora=True)
    export("out", "whole")
    assert changes_in("generation_config.json").items() >= {("max_new_tokens", 7)}
    transformers.GenerationConfig(eos_token_id=[2, 7]).save_pretrained("out")
    export("out", "edited")
    assert read("edited/generation_config.json")["eos_token_id"] == [2, 7]


@pytest.mark.parametrize("flags", [[], ["--changes_only"]])
@pytest.mark.parametrize("lora", [False, True])
def test_no_file_and_no_path_of_the_users_is_shared(lora, flags):
    base = Path(published_by_4("secret/base")).resolve()
    for name in ("config.json", "tokenizer_config.json"):
        edit_json(base / name, _name_or_path="/secret/place")
    model = load(base)
    model.config.train_file = "/mnt/secret/train.jsonl"
    tuned(model, AutoTokenizer.from_pretrained(base), lora=lora)
    own = ["preprocessing_data.py", "modeling_notes.py", "tokenizer_corpus.txt", "vocab_by_user.csv", "my.model"]
    for name in [*own, "chat_template_draft.txt", "LICENSE_key.txt"]:
        Path("out", name).write_text("secret")
        Path(base, name).write_text("secret")
    Path("out/README.md").write_text("# Notes\nTrained on `/mnt/secret/train.jsonl`.")
    export("out", "shared", *flags)
    assert [path.name for path in Path("shared").iterdir() if b"secret" in path.read_bytes()] == []


def test_a_shared_adapter_finds_a_local_base_only_on_its_own_machine(monkeypatch):
    model = tuned(load(saved_base()))
    export("out", "shared", "--changes_only")
    export("shared", "here")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", "another machine's")
    with pytest.raises(FreezeError, match="does not name its base.*--base"):
        export("shared", "there")
    export("shared", "there", "--base", "base")
    for folder in ("here", "there"):
        torch.testing.assert_close(logits(load(folder)), logits(model))


OWN_CODE = """
from transformers import LlamaForCausalLM

from .helping import SCALE


class Mine(LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **kwargs):
        output = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        output.logits = SCALE * output.logits
        return output
"""


@pytest.mark.parametrize("flags", [[], ["--trust_remote_code"]])
@pytest.mark.parametrize("lora", [False, True])
def test_a_models_own_code_comes_with_what_it_imports(lora, flags, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").resolve()))
    saved_base()
    for name, text in {"modeling_mine": OWN_CODE, "helping": "SCALE = 2", "my_script": ""}.items():
        Path(f"base/{name}.py").write_text(text + "\n")
    edit_json("base/config.json", auto_map={"AutoModelForCausalLM": "modeling_mine.Mine"}, architectures=["Mine"])
    model = tuned(load("base", trust_remote_code=True), lora=lora)
    assert codes(export("out", "whole", *flags)) == set()
    assert {path.name for path in Path("whole").glob("*.py")} == {"modeling_mine.py", "helping.py"}
    torch.testing.assert_close(logits(load("whole", trust_remote_code=True)), logits(model))
    assert "trust_remote_code=True" in Path("whole/README.md").read_text()
    Path("whole/modeling_mine.py").unlink()
    assert tiny.codes(verify_checkpoint("whole").findings) == {"lost-code"}


def test_a_model_whose_own_class_is_in_no_file_is_refused():
    edit_json(
        f"{saved_base()}/config.json", auto_map={"AutoModelForCausalLM": "modeling_mine.Mine"}, architectures=["Mine"]
    )
    with pytest.raises(FreezeError, match="names modeling_mine.py, which is not here"):
        export("base", "whole", "--base", "base")


def test_a_processor_is_the_bases_with_what_the_run_changed_and_its_loss_is_told():
    families.save_base("whisper", "base")
    transformers.WhisperFeatureExtractor(feature_size=8).save_pretrained("base")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("base")
    tuned(model, data=families.samples("whisper"))
    assert "lost-processor" in tiny.codes(verify_checkpoint("out", base="base").findings)
    export("out", "whole")
    assert changes_in("preprocessor_config.json") == {}
    shutil.rmtree("whole")
    trained = read("base/preprocessor_config.json") | {"hop_length": 80}
    Path("out/processor_config.json").write_text(json.dumps({"feature_extractor": trained}))
    export("out", "whole")
    assert changes_in("preprocessor_config.json") == {"hop_length": 80}
