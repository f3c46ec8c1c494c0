"""A bad save, or a diverged run, stops every rank; the engines' own files are checked."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from helpers import tiny, two_ranks
from helpers.damage import spoiling
from helpers.folders import KEEPING_ONE, folders
from helpers.two_ranks import SHARDED, load_base, observe
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint
from hf_freeze.checkpoints.verifying import parallel_scanner
from hf_freeze.trainer import save_checks

pytestmark = pytest.mark.slow


def error_of(engine, *callbacks, then=lambda run: None, **changes):
    with pytest.raises(FreezeError) as error:
        run = two_ranks.trainer(engine, load_base, FreezeTopN(2), *callbacks, **changes)
        run.train()
        two_ranks.assert_engine(run, engine)
        then(run)
    return str(error.value)


def corrupt_under(engine):
    return error_of(engine, kind=spoiling(4), **KEEPING_ONE)


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp2"])
def test_a_corrupt_save_stops_every_rank(engine):
    tiny.saved_model()
    assert all("checkpoint-4 is corrupt" in error for error in two_ranks.launch(corrupt_under, engine))
    assert folders() == ["_corrupt-checkpoint-4", "checkpoint-2"]


def saving_nothing():
    return error_of("fsdp2", then=lambda run: run.save_model("base"), **SHARDED)


def test_a_final_save_that_wrote_nothing_is_not_mistaken_for_the_old_model():
    tiny.saved_model()
    assert all("wrote nothing" in error for error in two_ranks.launch(saving_nothing))


def saving_only_shards():
    trained = {}

    def save(run):
        trained.update(two_ranks.whole_weights(run))
        run.save_model()

    return error_of("fsdp2", then=save, **SHARDED), trained


def test_such_a_save_keeps_the_trained_weights_as_shards():
    from accelerate.utils import merge_fsdp_weights

    tiny.saved_model()
    error, trained = two_ranks.launch(saving_only_shards)[0]
    assert "out/trained-shards" in error
    merge_fsdp_weights("out/trained-shards/pytorch_model_fsdp_0", "joined")
    tiny.assert_same_weights(load_file("joined/model.safetensors"), trained)


def diverging_on_one_rank():
    def poison(model, **_):
        if dist.get_rank() == 1:
            model.lm_head.register_forward_hook(lambda _m, _i, output: output * torch.nan)

    return error_of("zero2", tiny.on("step_end", poison, step=1), max_steps=30)


def test_divergence_stops_every_rank():
    tiny.saved_model()
    assert all("NaN or inf" in error for error in two_ranks.launch(diverging_on_one_rank))


def verifying_slowly():
    from hf_freeze.checkpoints.verifying.verify import Verification

    original = Verification.run
    run = two_ranks.trainer("ddp", load_base, FreezeTopN(2), save_strategy="steps")
    run.add_callback(
        tiny.on("step_end", lambda **_: dist.group.WORLD.set_timeout(two_ranks.datetime.timedelta(seconds=4)))
    )
    Verification.run = lambda *args, **kwargs: (time.sleep(6), original(*args, **kwargs))[1]
    run.train()
    return run.state.global_step


def test_a_slow_verification_does_not_time_the_other_rank_out():
    tiny.saved_model()
    assert two_ranks.launch(verifying_slowly) == [3, 3]


def on_two_nodes(engine):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    settings = dict(folder=f"node{dist.get_rank()}", save_on_each_node=True, **KEEPING_ONE)
    observe(engine, load_base, FreezeTopN(2), **settings)


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_node_local_disks_are_not_missing_shards(engine):
    tiny.saved_model()
    two_ranks.launch(on_two_nodes, engine)
    for node in ("node0", "node1"):
        assert len(list(Path(node).glob("*/global_step6/*optim_states.pt"))) == 1
        assert verify_checkpoint(node).findings == []


def saved_the_wrong_ways():
    run = two_ranks.trainer("zero3", load_base, save_strategy="steps", gather=False)
    run.train()
    if dist.get_rank() == 0:
        run.model.save_pretrained("ungathered")
    run = two_ranks.trainer("zero3", lambda: tiny.with_lora(load_base()), FreezeTopN(0), folder="lora")
    run.train()
    if dist.get_rank() == 0:
        run.model.save_pretrained("ungathered-lora", save_embedding_layers=False)
    observe("zero1", lambda: tiny.by_hand(load_base(), "layers.0"), folder="zero1", save_strategy="steps")


def consolidated(finding, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(tiny.sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    tiny.subprocess.run(finding.fix.removeprefix("Run: "), shell=True, check=True, capture_output=True)


def test_deepspeed_saves_that_go_wrong_by_the_real_route(monkeypatch):
    tiny.saved_model()
    two_ranks.launch(saved_the_wrong_ways)
    for folder in ("ungathered", "ungathered-lora"):
        assert "empty-tensor" in tiny.codes(verify_checkpoint(folder).findings)
    shutil.copytree("out/checkpoint-3", "damaged")
    next(Path("damaged").glob("global_step3/*rank_1*optim_states.pt")).unlink()
    assert "missing-file" in tiny.codes(verify_checkpoint("damaged").findings)
    report = verify_checkpoint("out/checkpoint-3")
    assert report.verdict == "needs-consolidation"
    consolidated(report.findings[0], monkeypatch)
    assert verify_checkpoint("out/checkpoint-3").findings == []

    Path("zero1/checkpoint-3/model.safetensors").unlink()
    consolidated(verify_checkpoint("zero1/checkpoint-3").findings[0], monkeypatch)
    assert "missing-keys" in tiny.codes(verify_checkpoint("zero1/checkpoint-3").findings)


def saved_sharded():
    return observe("fsdp2", load_base, FreezeTopN(2), save_strategy="steps", **SHARDED)["weights"]


def test_fsdp_shards_are_checked_and_the_command_consolidates_them(monkeypatch):
    from safetensors.torch import load_file

    tiny.saved_model()
    weights = two_ranks.launch(saved_sharded)[0]
    for damage in (Path.unlink, lambda path: os.truncate(path, 5000)):
        shutil.copytree("out/checkpoint-3", "damaged", dirs_exist_ok=True)
        Path("damaged/hf_freeze.json").unlink()
        damage(Path("damaged/pytorch_model_fsdp_0/__1_0.distcp"))
        assert verify_checkpoint("damaged").verdict == "corrupt"
    consolidated(verify_checkpoint("out/checkpoint-3").findings[0], monkeypatch)
    assert verify_checkpoint("out").verdict == "ok"
    tiny.assert_same_weights(load_file("out/checkpoint-3/model.safetensors"), weights)


def saved_unusually(option):
    config = two_ranks.zero_config
    two_ranks.zero_config = lambda *args, **kwargs: config(*args, **kwargs) | {"checkpoint": option}
    observe("zero2", load_base, FreezeTopN(2), bf16=True, **KEEPING_ONE)
    two_ranks.zero_config = config
    return observe("zero2", load_base, FreezeTopN(2), resume=True, **{**KEEPING_ONE, "max_steps": 8})["losses"]


def test_deepspeeds_legacy_format_and_a_resume_in_another_dtype_are_sound():
    tiny.saved_model()
    assert len(two_ranks.launch(saved_unusually, {"checkpoint_serialization": False})[0]) == 8
    assert verify_checkpoint("out").findings == []


def saved_and_counted_under(engine):
    read, scan = [], parallel_scanner.scan
    parallel_scanner.scan = lambda tensor, *rest: (
        read.append((tensor.path.name, tensor.name, tensor.offset)) or scan(tensor, *rest)
    )
    run = observe(engine, load_base, FreezeTopN(2), max_steps=2, save_strategy="steps", save_steps=2)
    return run["weights"], read


@pytest.mark.parametrize("engine", ["zero1", "zero3"])
def test_ranks_share_the_reading_and_zero_to_fp32_has_the_frozen_weights(engine):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    tiny.saved_model()
    (weights, first), (_, second) = two_ranks.launch(saved_and_counted_under, engine)
    assert len(second) > 0.4 * len(first + second) and not set(first) & set(second)
    tiny.assert_same_weights(get_fp32_state_dict_from_zero_checkpoint("out/checkpoint-2"), weights)


def saved_after_evaluating(engine):
    both = dict(max_steps=2, save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2)
    compared = []
    take = save_checks.take_fingerprints
    save_checks.take_fingerprints = lambda *args: compared.append(take(*args)) or compared[-1]
    run = two_ranks.trainer(engine, two_ranks.load_base, FreezeTopN(2, cache_dir="cache"), **both)
    run.train()
    return compared[-1].keys() == compared[0].keys(), two_ranks.printed()


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_a_save_just_after_an_evaluation_is_compared_in_full(engine):
    tiny.saved_model()
    for is_compared_in_full, printed in two_ranks.launch(saved_after_evaluating, engine):
        assert is_compared_in_full and "not-checked" not in printed
    assert verify_checkpoint("out/checkpoint-2").verdict == "ok"
