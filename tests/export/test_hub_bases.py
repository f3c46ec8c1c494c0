"""A base on the Hub is the commit that trained: on another machine, after the Hub has moved on, and offline."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from helpers import mock_hub, tiny
from helpers.exports import layout_of, load, logits, saved_base

pytestmark = pytest.mark.slow
TRAIN = """
import torch
from helpers import tiny
from helpers.exports import load, logits
from hf_freeze import FreezeTopN

load("lab/base")  # so that the cache has main too
for folder, wrap in {"adapter": tiny.with_lora, "layers": lambda model: model}.items():
    run = tiny.train(wrap(load("lab/base", revision="early")), FreezeTopN(2), folder=folder)
    run.save_model()
    torch.save(logits(run.model), f"{folder}.pt")
"""


def succeeds(*words, environment, **settings):
    result = tiny.command(*words, env=environment, **settings)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def with_shards_of_other_names(folder):
    for shard in Path(folder).glob("model-*"):
        shard.rename(shard.with_name(shard.name.replace("model-", "part-")))
    index = Path(folder, "model.safetensors.index.json")
    index.write_text(index.read_text().replace('"model-', '"part-'))
    Path(folder, "LICENSE").write_text("A licence.")
    return folder


def test_the_commit_that_trained_is_used_offline_and_on_another_machine():
    branches = dict(main=saved_base("main"), early=with_shards_of_other_names(saved_base("early", seed=1)))
    with mock_hub.serving(**branches) as environment:
        succeeds(program=["-c", TRAIN], environment=environment)
        succeeds("export", "adapter", "offline", environment=environment | {"HF_HUB_OFFLINE": "1"})
        shutil.rmtree("cache")
        succeeds("export", "layers", "whole", environment=environment)
        succeeds("export", "adapter", "shared", "--changes_only", environment=environment)
        shutil.rmtree("cache")
        succeeds("export", "shared", "merged", environment=environment)
    for folder, run in {"offline": "adapter", "whole": "layers", "merged": "adapter"}.items():
        torch.testing.assert_close(logits(load(folder)), torch.load(f"{run}.pt"))
    assert layout_of("whole") == layout_of("merged") and Path("whole/LICENSE").exists()
    shared = json.loads(Path("shared/adapter_config.json").read_text())
    assert (shared["base_model_name_or_path"], shared["revision"]) == ("lab/base", mock_hub.commit_of("early"))
