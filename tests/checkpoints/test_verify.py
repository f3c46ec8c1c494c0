"""Damage is found and named; what only looks like damage is not."""

import io
import json
import os
import pickle
import random
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import tiny
from helpers.damage import edit_json, flip_a_bit, overwrite, rewrite
from helpers.models import llava
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint
from hf_freeze.checkpoints.files.inert_pickle import load_inert
from hf_freeze.checkpoints.files.safetensors_file import read_safetensors
from hf_freeze.checkpoints.files.stored_tensors import MAX_HEADER_BYTES, Damaged
from hf_freeze.checkpoints.files.tensor_reader import CHUNK_BYTES
from hf_freeze.checkpoints.verifying.tensor_pass import scan

WEIGHTS = Path("m/model.safetensors")
INDEX = Path("m/model.safetensors.index.json")
KEY = "model.layers.1.mlp.up_proj.weight"


def set_one(value):
    return lambda: rewrite(lambda tensors: tensors[KEY][3].__setitem__(5, value))


def sharded():
    shutil.rmtree("m")
    tiny.model().save_pretrained("m", max_shard_size="40KB")
    return sorted(Path("m").glob("model-*.safetensors"))


def repoint(target):
    shards = sharded()
    weight_map = json.loads(INDEX.read_text())["weight_map"]
    other = next(shard.name for shard in shards if shard.name != weight_map[KEY])
    edit_json(INDEX, weight_map={**weight_map, KEY: target or other})


def as_bin(state=None, **settings):
    torch.save(state or load_file(WEIGHTS), "m/pytorch_model.bin", **settings)
    WEIGHTS.unlink()
    return "m/pytorch_model.bin"


def adapter():
    shutil.rmtree("m")
    tiny.with_lora(tiny.model()).save_pretrained("m")
    return "m/adapter_model.safetensors"


def without(part):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if part not in key}


def one_expert_missing():
    tiny.model("mixtral").save_pretrained("m")
    rewrite(without("layers.1.block_sparse_moe.experts.2."))


DAMAGE = {
    "truncated": ("truncated", lambda: os.truncate(WEIGHTS, 100_000)),
    "empty": ("truncated", lambda: os.truncate(WEIGHTS, 0)),
    "zero-filled": ("zero-filled", lambda: WEIGHTS.write_bytes(bytes(WEIGHTS.stat().st_size))),
    "zeros after the header": ("zero-matrix", lambda: overwrite(WEIGHTS, 8000, bytes(WEIGHTS.stat().st_size - 8000))),
    "bad header": ("bad-header", lambda: overwrite(WEIGHTS, 40, b"\xff\xfe")),
    "lfs pointer": ("bad-header", lambda: WEIGHTS.write_text("version https://git-lfs.github.com/spec/v1\n")),
    "no weights": ("no-weights", WEIGHTS.unlink),
    "missing shard": ("missing-file", lambda: sharded()[1].unlink()),
    "missing index": ("missing-file", lambda: (sharded(), INDEX.unlink())),
    "index disagrees": ("bad-index", lambda: repoint(None)),
    "index points outside": ("bad-index", lambda: repoint("../other.safetensors")),
    "stale single file": ("stale-file", lambda: tiny.model(seed=1).save_pretrained("m", max_shard_size="40KB")),
    "shape [0]": ("empty-tensor", lambda: rewrite(lambda tensors: tensors.update({KEY: torch.zeros(0)}))),
    "flattened": ("wrong-shape", lambda: rewrite(lambda tensors: tensors.update({KEY: tensors[KEY].flatten()}))),
    "missing keys": ("missing-keys", lambda: rewrite(without("layers.0"))),
    "missing expert": ("wrong-shape" if tiny.V5 else "missing-keys", one_expert_missing),
    "compiled": ("wrapper-prefix", lambda: save_file(torch.compile(tiny.model()).state_dict(), WEIGHTS)),
    "ddp prefix": ("wrapper-prefix", lambda: rewrite(lambda tensors: {f"module.{k}": t for k, t in tensors.items()})),
    "vocabulary": ("vocabulary", lambda: edit_json("m/config.json", vocab_size=tiny.VOCAB + 8)),
    "tied head differs": ("tied-differs", lambda: edit_json("m/config.json", tie_word_embeddings=True)),
    "broken config": ("bad-json", lambda: os.truncate("m/config.json", 50)),
    "one nan": ("non-finite", set_one(torch.nan)),
    "one negative inf": ("non-finite", set_one(-torch.inf)),
    "zero matrix": ("zero-matrix", lambda: rewrite(lambda tensors: tensors.update({KEY: tensors[KEY] * 0}))),
    "empty adapter": ("empty-adapter", lambda: save_file({}, adapter())),
    "half an adapter": ("missing-keys", lambda: rewrite(without("lora_B"), adapter())),
    "truncated bin": ("truncated", lambda: os.truncate(as_bin(), 100_000)),
    "changed bin": ("bad-checksum", lambda: overwrite(as_bin(), 60_000, b"\1\2\3\4")),
    "nan in bin": ("non-finite", lambda: (set_one(torch.nan)(), as_bin())),
    "nan in old bin": ("non-finite", lambda: (set_one(torch.nan)(), as_bin(_use_new_zipfile_serialization=False))),
}


@pytest.mark.parametrize("name", DAMAGE)
@pytest.mark.smoke
def test_damage_is_found(name):
    code, damage = DAMAGE[name]
    tiny.model().save_pretrained("m")
    damage()
    report = verify_checkpoint("m")
    assert report.verdict == "corrupt" and code in tiny.codes(report.findings), report.findings
    assert all(finding.fix for finding in report.findings)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_cut_tokenizer_or_generation_config_is_found(name):
    os.truncate(tiny.saved_model() / name, 40)
    assert tiny.codes(verify_checkpoint("base").findings) == {"bad-json"}


def test_a_finding_names_the_file_and_the_tensor():
    tiny.model().save_pretrained("m")
    set_one(torch.nan)()
    (finding,) = verify_checkpoint("m").findings
    assert finding.file == str(WEIGHTS) and KEY in finding.message


def old_gpt2():
    tiny.model("gpt2").save_pretrained("m")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril(), "h.0.attn.masked_bias": torch.tensor(-torch.inf)}
    rewrite(lambda tensors: {**masks, **{key.removeprefix("transformer."): t for key, t in tensors.items()}})


def in_memory_layout(subject):
    subject.save_pretrained("m")
    save_file(subject.state_dict(), WEIGHTS)


def fresh_lora():
    from peft import LoraConfig, get_peft_model

    get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj", "embed_tokens"])).save_pretrained("m")


def transposed_bin():
    tiny.model().save_pretrained("m")
    as_bin({key: tensor.t().contiguous().t() for key, tensor in load_file(WEIGHTS).items()})


SOUND = {
    "tied head absent": lambda: tiny.model(tie_word_embeddings=True).save_pretrained("m"),
    "tied head present": lambda: (
        s := tiny.model(tie_word_embeddings=True),
        s.save_pretrained("m"),
        as_bin(s.state_dict()),
    ),
    "zero B matrices": fresh_lora,
    "gemma's zero norms": lambda: tiny.model("gemma2").save_pretrained("m"),
    "moe as saved": lambda: tiny.model("mixtral").save_pretrained("m"),
    "moe as in memory": lambda: in_memory_layout(tiny.model("mixtral")),
    "vlm as saved": lambda: llava().save_pretrained("m"),
    "vlm as in memory": lambda: in_memory_layout(llava()),
    "old hub file": old_gpt2,
    "padded vocabulary": lambda: tiny.saved_model("m", vocab_size=128),
    "single file over shards": lambda: (Path("m").mkdir(), sharded(), tiny.model().save_pretrained("m")),
    "a variant": lambda: tiny.model().save_pretrained("m", variant="fp16"),
    "a variant in shards": lambda: tiny.model().save_pretrained("m", variant="fp16", max_shard_size="40KB"),
    "bf16": lambda: tiny.model().bfloat16().save_pretrained("m"),
    "mamba": lambda: tiny.model("mamba").save_pretrained("m"),
    "transposed bin": transposed_bin,
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.smoke
def test_no_false_alarm(name):
    SOUND[name]()
    report = verify_checkpoint("m")
    assert (report.verdict, report.findings) == ("ok", [])
    assert not report.unchecked or name == "zero B matrices"


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"],
)
def test_real_hub_models_are_ok(name):
    report = verify_checkpoint(tiny.from_hub(name))
    assert (report.verdict, report.findings, report.unchecked) == ("ok", [], [])


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickle_and_no_remote_code_is_run():
    tiny.model().save_pretrained("m")
    as_bin({**load_file(WEIGHTS), "extra": Payload()})
    assert "unsafe-pickle" in tiny.codes(verify_checkpoint("m").findings)
    Path("m/pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    assert verify_checkpoint("m").verdict == "corrupt"
    tiny.model().save_pretrained("remote")
    Path("remote/own.py").write_text("import os; os.mkdir('ran')")
    edit_json("remote/config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    report = verify_checkpoint("remote")
    assert report.verdict == "ok" and "--trust_remote_code" in report.unchecked[0]
    assert not Path("ran").exists()


def trained(**changes):
    tiny.saved_model()
    tiny.train(tiny.model(), FreezeTopN(2), save_strategy="steps", **changes)
    return Path("out/checkpoint-3")


def test_one_flipped_bit_is_found_later():
    folder = trained()
    assert verify_checkpoint(folder).findings == []
    flip_a_bit(folder / "model.safetensors", KEY)
    (finding,) = verify_checkpoint(folder).findings
    assert (finding.code, finding.severity) == ("changed", "error") and KEY in finding.message


def test_a_newer_config_does_not_excuse_damage():
    folder = trained()
    time.sleep(0.02)
    edit_json(folder / "config.json", note="edited")
    for key in (KEY, "lm_head.weight", "model.norm.weight"):
        flip_a_bit(folder / "model.safetensors", key)
        assert verify_checkpoint(folder).verdict == "corrupt"
    size = (folder / "model.safetensors").stat().st_size
    overwrite(folder / "model.safetensors", size // 8, bytes(size - size // 8))
    assert verify_checkpoint(folder).verdict == "corrupt"


@pytest.mark.parametrize("resharded", [False, True])
def test_a_model_that_was_saved_again_is_not_called_corrupt(resharded):
    folder = trained()
    time.sleep(0.02)
    subject = tiny.model(seed=5)
    if resharded:
        subject.load_state_dict(load_file(folder / "model.safetensors"))
        (folder / "model.safetensors").unlink()
    subject.save_pretrained(folder, max_shard_size="90KB" if resharded else "1GB")
    report = verify_checkpoint(folder)
    assert (report.verdict, tiny.codes(report.findings)) == ("ok", {"record-stale"})


def test_a_version_1_record_is_read_and_a_later_one_is_not_misread():
    Path("m").mkdir()
    save_file({"w": torch.ones(2)}, WEIGHTS)
    digests = {"model.safetensors": {"w": "774376da7ad20e6b"}}
    record = {"format_version": 1, "frozen": ["w"], "frozen_keys": ["w"], "frozen_layers": 1, "digests": digests}
    Path("m/hf_freeze.json").write_text(json.dumps(record))
    assert verify_checkpoint("m").findings == []
    flip_a_bit(WEIGHTS, "w")
    assert tiny.codes(verify_checkpoint("m").findings) == {"changed"}
    edit_json("m/hf_freeze.json", format_version=2)
    assert "upgrade hf_freeze" in verify_checkpoint("m").findings[0].message


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("optimizer.pt", lambda path: os.truncate(path, 5000)),
        ("optimizer.pt", lambda path: overwrite(path, 50_000, b"\7")),
        ("optimizer.pt", Path.unlink),
        ("trainer_state.json", lambda path: os.truncate(path, 30)),
        ("trainer_state.json", Path.unlink),
        ("rng_state.pth", lambda path: os.truncate(path, 0)),
    ],
)
def test_damaged_state_is_found_without_a_record(file, damage):
    folder = trained()
    (folder / "hf_freeze.json").unlink()
    damage(folder / file)
    report = verify_checkpoint("out")
    assert report.checkpoints == {str(folder): "corrupt"} and file in str(report.findings[0])


def test_against_the_base():
    folder = trained()
    tiny.model().bfloat16().save_pretrained("narrow")
    assert verify_checkpoint(folder, base="base").findings == []
    edit_json(folder / "hf_freeze.json", digests={})
    rewrite(lambda tensors: {key: tensor.bfloat16() for key, tensor in tensors.items()}, folder / "model.safetensors")
    assert verify_checkpoint(folder, base="base").findings == []

    def spoil(tensors):
        tensors[KEY][0, 0] += 0.01
        tensors["lm_head.weight"] *= 240
        tensors["model.layers.3.mlp.up_proj.weight"] = load_file("narrow/model.safetensors")[
            "model.layers.3.mlp.up_proj.weight"
        ]

    rewrite(spoil, folder / "model.safetensors")
    found = {finding.code: finding.severity for finding in verify_checkpoint(folder, base="base").findings}
    assert found == {"frozen-changed": "error", "blown-up": "error", "never-moved": "warning"}


def test_paths_that_cannot_be_checked():
    tiny.model().save_pretrained("m")
    with pytest.raises(FreezeError, match="does not exist"):
        verify_checkpoint("nowhere")
    Path("empty").mkdir()
    with pytest.raises(FreezeError, match="as the base model"):
        verify_checkpoint("m", base="empty")


def test_headers_and_indexes_past_the_limits_are_refused():
    tiny.model().save_pretrained("m")
    overwrite(WEIGHTS, 0, (2**40).to_bytes(8, "little"))
    assert tiny.codes(verify_checkpoint("m").findings) == {"too-large"}
    sharded()
    os.truncate(INDEX, MAX_HEADER_BYTES + 1)
    report = verify_checkpoint("m")
    assert report.verdict == "not-checked" and "past our limit" in report.unchecked[0]
    INDEX.write_text("[" * 200_000)
    assert verify_checkpoint("m").verdict == "corrupt"


def test_the_lines_of_a_text_pickle_count_toward_its_limit():
    lines = pickle.dumps(["x" * 1000 + str(number) for number in range(20)], protocol=0)
    assert len(load_inert(io.BytesIO(lines), limit=len(lines)).root) == 20
    with pytest.raises(Damaged, match="past our limit"):
        load_inert(io.BytesIO(lines), limit=5000)


@pytest.mark.parametrize("name", ["f.safetensors", "f.bin"])
def test_cut_and_altered_files_never_crash_the_reader_or_pass_as_something_else(name):
    chance, path = random.Random(0), Path(name)
    tensors = {"a": torch.randn(4, 4), "b": torch.arange(3), "c": torch.randn(5).bfloat16()}
    (save_file if name.endswith("tensors") else torch.save)(tensors, path)
    original = path.read_bytes()
    for _ in range(150):
        path.write_bytes(original[: chance.randrange(len(original))])
        assert verify_checkpoint(path).verdict == "corrupt"
    for _ in range(600):
        data = bytearray(original)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice(b'0123456789{}[]",:-' + chance.randbytes(9))
        path.write_bytes(data)
        if verify_checkpoint(path).verdict == "ok" and name.endswith("tensors"):
            assert len(load_file(path)) == 3


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_integer_scan_agrees_with_torch(dtype):
    torch.manual_seed(0)
    tensors = {
        f"random {i}": (torch.randn(CHUNK_BYTES // 2 + i) * 10 ** (i - 3) - i % 2 * 9).to(dtype) for i in range(6)
    }
    for index, value in enumerate((torch.nan, -torch.nan, torch.inf, -torch.inf, torch.finfo(dtype).min)):
        tensors[f"special {index}"] = torch.cat([tensors["random 2"], torch.tensor([value], dtype=dtype)])
    save_file(tensors, "f.safetensors")
    for stored in read_safetensors(Path("f.safetensors")).tensors:
        assert scan(stored).peak == pytest.approx(tensors[stored.name].abs().max().item(), rel=0, abs=0, nan_ok=True)
