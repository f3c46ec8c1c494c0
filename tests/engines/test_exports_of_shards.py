"""Exporting what only DeepSpeed's or FSDP's own files hold."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch

from helpers import tiny, two_ranks
from helpers.exports import export, layout_of, load, saved_base
from helpers.two_ranks import SHARDED, load_base, observe
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.cli import main

pytestmark = pytest.mark.slow


def load_with_lora():
    return tiny.with_lora(load_base())


def trained(engine, load=load_base, n=2, **changes):
    return observe(engine, load, FreezeTopN(n), save_strategy="steps", **changes)["weights"]


@pytest.mark.parametrize(
    ("engine", "kind", "changes"),
    [
        ("zero3", "llama", {"gather": False}),
        ("zero3", "mixtral", {"gather": False}),
        ("zero1", "llama", {}),
        ("fsdp2", "llama", SHARDED),
    ],
)
def test_shards_export_as_the_weights_that_trained(engine, kind, changes):
    saved_base(kind=kind)
    weights = two_ranks.launch(trained, engine, **changes)[0]
    if engine == "zero1":
        Path("out/checkpoint-3/model.safetensors").unlink()
    export("out", "whole")
    export("out", "changes", "--changes_only")
    export("changes", "again")
    for folder in ("whole", "again"):
        tiny.assert_same_weights(dict(load(folder).named_parameters()), weights)
        assert layout_of(folder) == layout_of("base")


@pytest.mark.parametrize(("engine", "changes"), [("zero3", {"gather": False}), ("fsdp2", SHARDED)])
def test_shards_compare_as_their_export_does(engine, changes, capsys):
    saved_base(vocab_size=len(tiny.byte_tokenizer()))
    two_ranks.launch(trained, engine, **changes)
    export("out", "whole")
    Path("prose.txt").write_text("Some ordinary text.")
    capsys.readouterr()
    assert main(["compare", "out", "whole", "--base", "base", "--data", "prose.txt", "--json"]) == 0
    of_shards, of_export = json.loads(capsys.readouterr().out)["results"]
    assert of_shards["loss"] == pytest.approx(of_export["loss"], abs=1e-5) and of_shards["kl"] > 0


def test_an_adapter_in_zero3s_shards_is_merged_and_knows_its_base():
    saved_base()
    weights = two_ranks.launch(trained, "zero3", load_with_lora, 0, gather=False)[0]
    expected = load_with_lora()
    expected.load_state_dict(weights)
    export("out", "whole")
    tiny.assert_same_weights(load("whole"), expected.merge_and_unload())
    with pytest.raises(FreezeError, match="not the model that was trained on"):
        export("out", "wrong", "--base", saved_base("other", seed=1))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_code_in_the_shards_is_run_only_when_they_are_trusted(engine):
    saved_base()
    two_ranks.launch(trained, engine, **(SHARDED if engine == "fsdp2" else {"gather": False}))
    Path("out/checkpoint-3/hf_freeze.json").unlink()
    if engine == "zero3":
        path = next(Path("out").glob("*/global_step3/*rank_0*model_states.pt"))
        torch.save(torch.load(path, weights_only=False) | {"extra": MakesAFolder()}, path)
    else:
        path = Path("out/checkpoint-3/pytorch_model_fsdp_0/.metadata")
        index = pickle.loads(path.read_bytes())
        index.extra = MakesAFolder()
        path.write_bytes(pickle.dumps(index))
    with pytest.raises(FreezeError, match="--trust_remote_code"):
        export("out", "whole", "--base", "base")
    export("out", "whole", "--base", "base", "--trust_remote_code")
    assert Path("ran").exists()
