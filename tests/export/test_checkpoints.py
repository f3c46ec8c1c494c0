"""Exporting whole and slim checkpoints, as a model and as just their changes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file

from helpers import tiny
from helpers.exports import codes, digests_under, export, layout_of, load, logits, saved_base, tensors_in
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.cli import main

SAVING = dict(save_strategy="steps", save_steps=2, max_steps=4)


def trained(freezing=None, loaded_in="auto", **changes):
    """Train the model in the folder "base" into "out", and return it."""
    return tiny.train(load("base", dtype=loaded_in), freezing or FreezeTopN(2), **{**SAVING, **changes}).model


def is_close(ours, theirs):
    """A kernel's last bits depend on how a weight is aligned in memory."""
    return torch.allclose(ours, theirs, rtol=0, atol=4e-6)


def on_base(adapter, base="base", **options):
    from peft import PeftModel

    return PeftModel.from_pretrained(load(base, **options), adapter)


@pytest.mark.parametrize(
    ("kind", "sizes", "freezing"),
    [
        pytest.param("llama", {}, dict(n=2), marks=pytest.mark.smoke),
        ("llama", {}, dict(n=1, train_every=2, slim_checkpoints=True)),
        ("llama", {}, dict(n=2, stream_weights=True, also="lm_head")),
        ("llama", {"tie_word_embeddings": True}, dict(n=2)),
        ("llama", {"tie_word_embeddings": True}, dict(n=2, keep="embed_tokens")),
        ("llama", {"tie_word_embeddings": True}, dict(n=2, untie_head=True)),
        ("mixtral", {}, dict(n=2)),
        ("gpt2", {}, dict(n=2)),
        ("mamba", {}, dict(n=2)),
    ],
)
def test_both_kinds_of_export_give_the_trained_logits_and_one_turns_into_the_other(kind, sizes, freezing):
    saved_base(kind=kind, **sizes)
    expected = logits(trained(FreezeTopN(**freezing)))
    before = digests_under(".")
    assert export("out", "whole")["checkpoint"] == "out/checkpoint-4"
    export("out", "changes", "--changes_only")
    export("changes", "again")
    for model in (load("whole"), on_base("changes"), load("again")):
        assert is_close(logits(model), expected)
    assert layout_of("whole") == layout_of("again") and layout_of("whole").items() >= layout_of("base").items()
    assert digests_under(".").items() >= before.items()
    assert not any(re.search(r"(layers|h)\.0\.", key) for key in tensors_in("changes") if "lora_" not in key)


@pytest.mark.parametrize("how", ["masters", "loaded in fp32"])
def test_the_export_has_the_bases_dtype_and_the_changes_have_the_checkpoints(how):
    saved_base(dtype=torch.bfloat16)
    if how == "masters":
        trained(FreezeTopN(2, trainable_dtype="float32"), bf16=True)
    else:
        trained(loaded_in=torch.float32)
    assert codes(export("out", "whole", "--rounding", "nearest")) == set() and layout_of("whole") == layout_of("base")
    rounded = {key: value.bfloat16() for key, value in tensors_in("out/checkpoint-4").items()}
    torch.testing.assert_close(tensors_in("whole"), rounded, rtol=0, atol=0)
    assert load("whole").dtype == torch.bfloat16 and load("whole").config.use_cache

    export("out", "changes", "--changes_only")
    exact = logits(load("out/checkpoint-4", dtype=torch.float32))
    assert is_close(logits(on_base("changes", dtype=torch.float32)), exact)


def test_how_far_each_layer_moved_is_printed(capsys):
    saved_base(hidden_size=256, intermediate_size=1024)  # so that its matrices are sampled
    trained(FreezeTopN(1, train_every=2))
    before, after = tensors_in("base"), tensors_in("out/checkpoint-4")
    expected = {}
    for part in ("lm_head", "model.layers.1", "model.layers.3", "model.norm"):
        keys = [key for key in before if key.startswith(f"{part}.")]
        change = torch.cat([(after[key] - before[key]).flatten() for key in keys]).norm()
        expected[part] = float(change / torch.cat([before[key].flatten() for key in keys]).norm())
    assert export("out", "whole")["moved"] == pytest.approx(expected, rel=0.03)
    assert main(["export", "out", "printed"]) == 0
    printed = capsys.readouterr().out
    assert "Exported out/checkpoint-4, the run's newest" in printed and re.search(r" 1: [\d.]+% +3: [\d.]+%", printed)


def test_a_large_movement_is_printed_in_plain_digits(capsys):
    saved_base()
    trained(learning_rate=0.3)
    assert main(["export", "out", "whole"]) == 0
    assert re.search(r"lm_head: \d{4}%", capsys.readouterr().out)


def test_added_tokens_are_exported_and_the_card_says_how_to_load_their_adapter():
    subject = load(saved_base())
    subject.resize_token_embeddings(tiny.VOCAB + 8)
    expected = logits(tiny.train(subject, FreezeTopN(2), **SAVING).model)
    export("out", "whole")
    export("out", "changes", "--changes_only")
    export("changes", "again")
    for name in ("whole", "changes", "again"):
        code = re.search(r"(?s)```python\n(.*?)```", Path(name, "README.md").read_text())[1]
        names = {}
        exec(code.replace("BASE_MODEL", "base"), names)
        assert is_close(logits(names["model"]), expected) and names["tokenizer"].chat_template


def test_keys_that_transformers_does_not_load_and_an_old_layout_stay_as_in_the_base():
    tiny.saved_model("base", "gpt2")
    old = {key.removeprefix("transformer."): value.clone() for key, value in tensors_in("base").items()}
    save_file(old | {"mtp.weight": torch.ones(3)}, "base/model.safetensors", {"format": "pt"})
    subject = tiny.AutoModelForCausalLM.from_pretrained("base")
    expected = logits(tiny.train(subject, FreezeTopN(2), **SAVING).model)
    assert main(["export", "out", "whole"]) == 0 and layout_of("whole") == layout_of("base")
    assert is_close(logits(tiny.AutoModelForCausalLM.from_pretrained("whole")), expected)


def test_a_runs_best_checkpoint_is_taken_and_a_damaged_one_passed_over():
    saved_base()
    best = dict(eval_strategy="steps", eval_steps=2, metric_for_best_model="loss", greater_is_better=True)
    trained(eval_data=tiny.samples(), **best)
    Path("out").rename("moved")
    Path("moved/checkpoint-4/optimizer.pt").unlink()
    report = export("moved", "best")
    assert (report["checkpoint"], report["reason"]) == ("moved/checkpoint-2", "the run's best checkpoint")

    weights = Path("moved/checkpoint-2/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\1")
    report = export("moved", "other")
    assert report["checkpoint"] == "moved/checkpoint-4" and codes(report) == {"skipped-checkpoint"}
    with pytest.raises(FreezeError, match="nothing sound.*\n.*Changed since it was verified"):
        export("moved/checkpoint-2", "damaged")


def test_a_runs_final_model_is_taken_unless_a_checkpoint_is_newer():
    saved_base()
    tiny.train(load("base"), FreezeTopN(2), **SAVING).save_model()
    assert export("out", "final")["reason"] == "the run's final model"
    assert "| 4 |" in Path("final/README.md").read_text()
    trained(resume=True, max_steps=6)
    assert export("out", "later")["checkpoint"] == "out/checkpoint-6"


def test_a_wrong_base_is_an_error_unless_it_was_neither_named_nor_needed():
    saved_base()
    expected = logits(trained())
    with pytest.raises(FreezeError, match="other is not the model that was trained on"):
        export("out", "whole", "--base", saved_base("other", seed=1))
    saved_base("base", seed=1)
    with pytest.raises(FreezeError, match="base is not the model that was trained on"):
        export("out", "changes", "--changes_only")
    report = export("out", "whole")
    assert not report["base"] and "not-checked" in codes(report) and is_close(logits(load("whole")), expected)


def test_without_its_base_a_checkpoint_still_loses_its_masters():
    saved_base(dtype=torch.bfloat16)
    trained(FreezeTopN(3, trainable_dtype="float32", slim_checkpoints=True), bf16=True)
    shutil.rmtree("base")
    assert codes(export("out", "whole")) == {"not-checked", "no-tokenizer", "rounding"}
    assert {(name, dtype) for name, dtype, _ in layout_of("whole").values()} == {("model.safetensors", torch.bfloat16)}
    assert "`model.layers 3`" in Path("whole/README.md").read_text()


def test_changes_only_says_when_there_is_nothing_to_leave_out():
    saved_base()
    trained(FreezeTopN(0))
    with pytest.raises(FreezeError, match="Every layer has changed"):
        export("out", "changes", "--changes_only")
    with pytest.raises(FreezeError, match="no changes"):
        export("base", "changes", "--changes_only", "--base", "base")


def test_the_card_has_the_base_the_layers_the_settings_and_the_losses_and_nothing_private(tmp_path):
    cached = saved_base(tmp_path / "hub/models--someone--tiny/snapshots/0abc")
    private = dict(hub_token="hf_secret", run_name="/home/me/run", hub_model_id="me/secret")
    run = tiny.train(load(cached), FreezeTopN(1, train_every=2), **SAVING, **private)
    export(tmp_path / "out", tmp_path / "whole")
    export("out", "changes", "--changes_only")
    for folder, library in (("whole", "transformers"), ("changes", "peft")):
        card = ModelCard.load(f"{folder}/README.md")
        assert (card.data.base_model, card.data.library_name) == ("someone/tiny", library)
        for part in ("`model.layers 1, 3`", "| learning_rate | 0.01 |", f"| 4 | {tiny.losses(run)[-1]:.4g} |"):
            assert part in card.text
        assert "num_train_epochs" not in card.text  # max_steps overruled it
        for path in Path(folder).glob("*.[jm]*"):
            assert not re.search(f"secret|/home/|{tmp_path}", path.read_text()), path


def test_a_users_own_card_is_kept_and_a_generated_one_is_not():
    pytest.importorskip("peft")
    run = tiny.train(tiny.with_lora(load(Path(saved_base()).resolve())), FreezeTopN(0), **SAVING)
    run.create_model_card()
    assert Path("out/checkpoint-4/README.md").exists() and Path("out/README.md").exists()
    export("out", "ours")
    assert (
        "| LoRA's r | 4 |" in Path("ours/README.md").read_text()
        and str(Path.cwd()) not in Path("ours/README.md").read_text()
    )
    Path("out/README.md").write_bytes(own := "\ufeff# Mine\r\n".encode())
    export("out", "theirs")
    assert Path("theirs/README.md").read_bytes() == own
    Path("out/README.md").write_text(f"---\nbase_model: {Path('base').resolve()}\n---\n# Mine")
    assert "holds a local path" in str(export("out", "again")) and "Mine" not in Path("again/README.md").read_text()


@pytest.mark.parametrize("name", ["checkpoint-2", "checkpoint-3"])
def test_checkpoints_of_both_releases_export(name):
    released = tiny.ROOT / "tests/data" / name
    assert "base" not in json.loads((released / "hf_freeze.json").read_text())
    export(released, "whole")
    torch.testing.assert_close(tensors_in("whole"), tensors_in(released), rtol=0, atol=0)

    frozen = json.loads((released / "hf_freeze.json").read_text())["frozen_keys"]
    shutil.copytree("whole", "base", ignore=shutil.ignore_patterns("hf_freeze.json"))
    before = {key: value * (1 if key in frozen else 0.9) for key, value in tensors_in(released).items()}
    save_file(before, "base/model.safetensors", {"format": "pt"})
    export(released, "changes", "--changes_only", "--base", "base")
    assert is_close(logits_of_few_tokens(on_base("changes")), logits_of_few_tokens(load(released)))


def logits_of_few_tokens(model):
    return model(input_ids=torch.tensor([[3, 4, 5]])).logits


def test_changes_only_refuses_a_changed_config_and_keeps_the_generation_config():
    pytest.importorskip("peft")
    tiny.train(load(saved_base(), rms_norm_eps=1e-2), FreezeTopN(2), **SAVING)
    with pytest.raises(FreezeError, match="another rms_norm_eps"):
        export("out", "changes", "--changes_only")
    shutil.rmtree("out")
    model = load("base", attention_dropout=0.1)
    model.generation_config.eos_token_id = [2, 7]
    tiny.train(model, FreezeTopN(2), **SAVING)
    export("out", "changes", "--changes_only")
    export("changes", "whole")
    assert {2, 7} <= set(load("whole").generation_config.eos_token_id)


def test_an_export_of_an_export_does_not_claim_that_every_layer_trained():
    saved_base()
    trained()
    export("out", "first")
    export("first", "second", "--dtype", "bfloat16")
    assert "embed_tokens" not in Path("second/README.md").read_text()


def test_a_card_of_trls_is_said_to_be_replaced():
    saved_base()
    trained()
    Path("out/README.md").write_text("It has been trained using [TRL](link).\n\n## My evaluation\n")
    assert "generated by TRL" in str(export("out", "served")["findings"])
