"""Drawn runs: each export gives the logits of the model that trained, or is refused for a reason in the manual.

`--draws 300` runs more of them, and `-rP` then shows each draw and its outcome.
"""

import json
import os
import random
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

from helpers import families, tiny, two_ranks
from helpers.exports import export, tensors_in
from hf_freeze import FreezeError, FreezeTopN

peft = pytest.importorskip("peft")
OLDER_PYTHON = tiny.ROOT / ".venv-v4/bin/python"
WHOLE_LAYERS = ["top layers", "spaced", "slim", "streamed", "untied head", "all"]
ADAPTERS = ["lora", "lora", "dora", "lora and head", "named lora", "add_adapter", "lora and tokens"]
# The words of each refusal that a recorded run may get, and those by which the manual lists it.
REFUSALS = {
    "an adapter cannot carry": "changed the config",
    "its base is not one": "another head",
    "Every layer has changed": "every layer",
    "added rows are lost": "added rows",
    "cannot be untied": "unties an encoder-decoder",
    "is in no module that peft could carry": "in no module",
}


class Draw(NamedTuple):
    family: str
    method: str
    changes: tuple
    engine: str | None
    folder: str
    saves: str
    dtype: str
    changes_only: bool


def draw(seed, on_4_57=False):
    chance = random.Random(seed)
    family = chance.choice(
        [name for name in families.FAMILIES if tiny.V5 and not on_4_57 or name not in families.ONLY_IN_5]
    )
    is_causal = families.FAMILIES[family].tuned_as == families.CAUSAL
    method = chance.choice(WHOLE_LAYERS + ADAPTERS)
    if not is_causal and method in ("streamed", "untied head", "lora and tokens"):
        method = "top layers"
    changes = [name for name in ("rope", "tokens", "pad", "template") if chance.random() < 0.25]
    if method == "lora and tokens":
        changes.append("tokens")
    can_shard = is_causal and method in ("top layers", "all", "lora", "named lora") and "tokens" not in changes
    return Draw(
        family=family,
        method=method,
        changes=tuple(sorted(set(changes))),
        engine=chance.choice([None, "zero3", "fsdp2"]) if can_shard and not on_4_57 else None,
        folder=chance.choice(["new", "reused", "copied", "reused and copied", "resumed"]),
        saves=chance.choice(["checkpoints", "final", "both"]),
        dtype=chance.choice(["float32"] * 3 + ["bfloat16"]),
        changes_only=chance.random() < 0.3 and not on_4_57,
    )


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        seeds = range(metafunc.config.getoption("draws"))
        slow = pytest.mark.slow
        metafunc.parametrize("seed", [pytest.param(seed, marks=slow if draw(seed).engine else ()) for seed in seeds])


def tokenizer_of(run):
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    if "tokens" in run.changes:
        tokenizer.add_special_tokens({"additional_special_tokens": ["<a>", "<b>", "<c>", "<new>"]})
    if "pad" in run.changes:
        tokenizer.pad_token = tokenizer.eos_token
    if "template" in run.changes:
        tokenizer.chat_template = "<s>{{ messages[0].content }}</s>"
    return tokenizer


def config_of(run):
    family = families.FAMILIES[run.family]
    config = transformers.AutoConfig.from_pretrained("base", **family.loading)
    language = config.get_text_config()
    if "rope" in run.changes and getattr(language, "rope_parameters", None):
        language.rope_parameters.get("full_attention", language.rope_parameters).update(rope_type="linear", factor=4.0)
    elif "rope" in run.changes and hasattr(language, "rope_scaling"):
        language.rope_scaling = dict(rope_type="linear", factor=4.0)
    return config


def model_of(run, seed=0):
    """Load the base as the draw says, with its adapter."""
    family = families.FAMILIES[run.family]
    torch.manual_seed(seed)
    model = getattr(transformers, family.tuned_as).from_pretrained("base", config=config_of(run), dtype=torch.float32)
    if "tokens" in run.changes and run.family != "wav2vec2":
        model.resize_token_embeddings(len(tokenizer_of(run)), mean_resizing=False)
    if run.method in WHOLE_LAYERS:
        return model
    settings = dict(r=4, target_modules=list(family.targets), use_dora=run.method == "dora")
    heads = [
        name
        for name, _ in model.named_children()
        if name in ("lm_head", "embed_out", "proj_out", "score", "classifier")
    ]
    if run.method == "lora and head" or family.inputs == "classes":
        settings["modules_to_save"] = heads
    if run.method == "lora and tokens":
        settings["trainable_token_indices"] = list(range(tiny.VOCAB, len(tokenizer_of(run))))
    config = peft.LoraConfig(**settings)
    if run.method == "add_adapter":
        model.add_adapter(config, "mine")
        return model
    if run.method != "named lora":
        return peft.get_peft_model(model, config)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(family.targets)))
    model.add_adapter("second", config)
    model.set_adapter("second")
    return model


def freezing_of(run):
    options = {
        "spaced": dict(n=1, train_every=2),
        "slim": dict(n=2, slim_checkpoints=True),
        "streamed": dict(n=2, stream_weights=True),
        "untied head": dict(n=2, untie_head=True),
        "top layers": dict(n=2),
    }
    return FreezeTopN(**options.get(run.method, dict(n=0)), lint=False)


def settings_of(run, **changes):
    saving = "no" if run.saves == "final" and run.folder != "resumed" and not run.engine else "steps"
    settings = dict(
        data=families.samples(run.family), save_strategy=saving, save_steps=2, max_steps=4, label_names=["labels"]
    )
    return settings | dict(remove_unused_columns=False, use_cpu=run.family == "wav2vec2" or not tiny.GPU) | changes


def train(run, seed=0, resume=None, **changes):
    trainer = tiny.trainer(model_of(run, seed), freezing_of(run), **settings_of(run, **changes))
    trainer.processing_class = tokenizer_of(run)
    trainer.train(resume_from_checkpoint=resume)
    if run.saves != "checkpoints":
        trainer.save_model()
    return trainer.model


def train_in_shards(run):
    """On two ranks, so that only the engine's own files have the weights. Returns the weights and the config."""
    sharding = two_ranks.SHARDED if run.engine == "fsdp2" else {"gather": False}
    trainer = two_ranks.trainer(run.engine, partial(model_of, run), freezing_of(run), **settings_of(run), **sharding)
    trainer.processing_class = tokenizer_of(run)
    trainer.train()
    two_ranks.assert_engine(trainer, run.engine)
    if trainer.is_world_process_zero():
        trainer.processing_class.save_pretrained("out/checkpoint-4")
    return two_ranks.whole_weights(trainer)


def trained_model(run):
    """Fill the folder "out" as the draw says, and return the model of its latest run."""
    if "reused" in run.folder:
        earlier = run._replace(method="lora" if run.method in WHOLE_LAYERS[:3] else "top layers", engine=None)
        train(earlier._replace(saves="both"), seed=1, max_steps=6, learning_rate=3e-3)
    if run.engine:
        model = model_of(run)
        model.load_state_dict(two_ranks.launch(train_in_shards, run)[0], strict=False)
    elif run.folder == "resumed":
        train(run, max_steps=2)
        model = train(run, resume=True)
    else:
        model = train(run)
    if "copied" in run.folder:
        Path("out").rename("before")
        shutil.copytree("before", "out")
        for index, path in enumerate(sorted(Path("out").rglob("*"), key=lambda path: hash(path.name) % 97)):
            os.utime(path, (index, index))
    return model


def exported(run):
    """Export "out" into "whole", perhaps by way of an adapter. Returns whether that was not refused."""
    try:
        if run.changes_only:
            export("out", "shared", "--changes_only")
        source = "shared" if run.changes_only else "out"
        export(source, "whole")
    except FreezeError as error:
        reasons = [words for words in REFUSALS if words in str(error)]
        assert reasons, error
        print(f"outcome: refused, {reasons[0]}")
        return False
    print("outcome: exported")
    if run.dtype == "bfloat16":  # whose last bits can change a router's choice, so the logits are compared in fp32
        Path("whole").rename("rounded")
        export(source, "whole", "--dtype", "float32")
        rounded = tensors_in("rounded")
        assert {value.dtype for value in rounded.values() if value.is_floating_point()} == {torch.bfloat16}
        torch.testing.assert_close(rounded, tensors_in("whole"), rtol=2**-7, atol=0, check_dtype=False)
    for path in [*Path("whole").iterdir(), *Path().glob("shared/*")]:
        assert str(Path.cwd()).encode() not in path.read_bytes(), path
    return True


def assert_is_the_twin(run, served, model):
    logits, ids = served
    expected = families.logits(run.family, model)
    assert logits.shape == expected.shape and ids == families.ids_of(tokenizer_of(run))
    assert (logits - expected).norm() / expected.norm() < 1e-4


def test_an_export_is_the_model_that_trained_or_is_refused(seed):
    run = draw(seed)
    print(run)
    families.save_base(run.family, "base", run.dtype)
    model = trained_model(run)
    if exported(run):
        assert_is_the_twin(run, families.served(run.family, "whole"), model)


@pytest.fixture(scope="module")
def on_4_57():
    """A function that has transformers 4.57 do a job of `families`."""
    if not (tiny.V5 and OLDER_PYTHON.exists()):
        pytest.skip("needs both releases: make .venv-v4/ready")
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([OLDER_PYTHON, "-m", "helpers.families"], **pipes) as process:

        def ask(*job):
            print(json.dumps([*job, os.path.abspath("answer.pt")]), file=process.stdin, flush=True)
            assert "done\n" in iter(process.stdout.readline, "")
            answer = torch.load("answer.pt")
            assert not isinstance(answer, str), answer
            return answer

        yield ask


@pytest.mark.slow
def test_a_base_of_4_57_exports_to_the_same_logits_there(seed, on_4_57):
    run = draw(seed, on_4_57=True)
    print(run)
    on_4_57("save_base", run.family, os.path.abspath("base"), run.dtype)
    model = trained_model(run)
    if exported(run):
        assert_is_the_twin(run, on_4_57("served", run.family, os.path.abspath("whole")), model)


def test_the_manual_lists_each_refusal():
    manual = re.sub(r"\s+", " ", (tiny.ROOT / "docs/exporting.md").read_text())
    assert [words for words in REFUSALS.values() if words not in manual] == []
