"""During training a bad save is caught when it is written, and never costs the last good one."""

import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer

import tiny
import two_ranks
from hf_freeze import FreezeError, FreezeTopN, LintConfig, VerifyCheckpoints, verify_checkpoint
from test_architectures import llava, with_images
from test_engines import SHARDED, load_base, observe
from test_verify import rewrite

SAVING = dict(max_steps=6, save_strategy="steps", save_steps=2, save_total_limit=1)


def folders(root="out"):
    return sorted(path.name for path in Path(root).iterdir() if path.is_dir())


def spoiling(step, damage=lambda folder: os.truncate(folder / "model.safetensors", 9000)):
    class Spoiling(Trainer):
        def _save_rng_state(self, output_dir):
            super()._save_rng_state(output_dir)
            if self.state.global_step == step and self.args.should_save:
                damage(Path(output_dir))

        def _push_from_checkpoint(self, folder):
            self.pushed.append(Path(folder).name)

        def _finish_current_push(self):
            pass

        pushed = []

    return Spoiling


@pytest.mark.parametrize("callback", [lambda: FreezeTopN(2), VerifyCheckpoints])
def test_a_corrupt_save_stops_the_run_and_keeps_the_last_good_one(callback):
    run = tiny.trainer(tiny.model(), callback(), kind=spoiling(4), **SAVING)
    run.args.push_to_hub = True
    with pytest.raises(FreezeError, match=r"(?s)checkpoint-4 is corrupt.*checkpoint-2 is kept.*truncated"):
        run.train()
    assert folders() == ["_corrupt-checkpoint-4", "checkpoint-2"] and run.pushed == ["checkpoint-2"]
    assert verify_checkpoint("out").verdict == "ok"


def test_on_corrupt_warn_goes_on_and_the_best_checkpoint_is_a_sound_one():
    best = dict(eval_data=tiny.samples(), eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
    with tiny.warned() as warnings:
        run = tiny.train(tiny.model(), FreezeTopN(2), VerifyCheckpoints("warn"), kind=spoiling(6), **SAVING, **best)
    assert "checkpoint-6 is corrupt" in warnings[0]
    assert Path(run.state.best_model_checkpoint).name == "checkpoint-4"
    assert folders() == ["_corrupt-checkpoint-6", "checkpoint-4"]


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_rotation_is_trainers_own(limit):
    settings = {**SAVING, "save_steps": 1, "save_total_limit": limit, "eval_strategy": "steps", "eval_steps": 1}
    settings |= dict(
        eval_data=tiny.samples(4), load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True
    )
    reference = tiny.train(tiny.by_hand(tiny.model(), *tiny.llama_prefix()), folder="plain", **settings)
    run = tiny.train(tiny.model(), FreezeTopN(2), **settings)
    assert folders() == folders("plain")
    tiny.assert_same_run(run, reference)


@pytest.mark.parametrize(
    ("kind", "name", "factor", "code"),
    [
        ("llama", "layers.0.mlp.up_proj", 1.0001, "frozen-changed"),
        ("mixtral", "layers.1.", 1.0001, "frozen-changed"),
        ("llama", "lm_head", 240, "blown-up"),
    ],
)
def test_values_are_held_against_the_start(kind, name, factor, code):
    def tamper(model, **_):
        matrices = [weight for key, weight in model.named_parameters() if name in key and weight.ndim > 1]
        matrices[-1].data.mul_(factor)

    with pytest.raises(FreezeError, match=code):
        tiny.train(tiny.model(kind), FreezeTopN(2), tiny.on("step_end", tamper, step=4), **SAVING)
    assert "checkpoint-2" in folders()


def test_matrices_that_never_move_are_a_warning_and_norms_in_bf16_are_not():
    with tiny.warned() as warnings:
        tiny.train(tiny.model(), VerifyCheckpoints(), learning_rate=0.0, **SAVING)
    assert len(warnings) == 1 and "never-moved" in warnings[0]
    with tiny.warned() as warnings:
        run = tiny.train(tiny.model().bfloat16(), FreezeTopN(2), learning_rate=3e-4, **SAVING)
    assert not warnings and (run.model.model.norm.weight == 1).all()


def test_an_adapter_is_verified_though_an_earlier_model_lies_beside_it():
    tiny.train(tiny.model(), FreezeTopN(2), **{**SAVING, "save_total_limit": None})
    spoil = spoiling(4, lambda folder: os.truncate(folder / "adapter_model.safetensors", 99))
    with tiny.warned() as warnings, pytest.raises(FreezeError, match="checkpoint-4 is corrupt"):
        tiny.train(tiny.with_lora(tiny.model()), FreezeTopN(2), kind=spoil, **{**SAVING, "save_total_limit": None})
    assert "side by side" in warnings[0] and verify_checkpoint("out/checkpoint-2").findings == []
    assert verify_checkpoint("out/_corrupt-checkpoint-4").verdict == "corrupt"


def test_a_subclass_with_an_older_releases_rotation_keeps_the_last_good_one():
    class Older(spoiling(4)):
        def _rotate_checkpoints(self, *args, **kwargs):
            super()._rotate_checkpoints(*args, **kwargs)

    with pytest.raises(FreezeError, match="checkpoint-2 is kept"):
        tiny.train(tiny.model(), FreezeTopN(2), kind=Older, **SAVING)


def test_a_format_of_the_users_own_and_a_narrower_dtype_both_resume():
    class Own(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            torch.save(self.model.state_dict(), f"{output_dir}/own.pt")

        def _load_from_checkpoint(self, folder, model=None):
            self.model.load_state_dict(torch.load(f"{folder}/own.pt"))

    for kind, dtype in ((Own, torch.float32), (Trainer, torch.bfloat16)):
        tiny.train(tiny.model(), FreezeTopN(2), kind=kind, folder=kind.__name__, **{**SAVING, "max_steps": 2})
        run = tiny.train(tiny.model().to(dtype), FreezeTopN(2), kind=kind, folder=kind.__name__, resume=True, **SAVING)
        assert [entry["step"] for entry in run.state.log_history if "loss" in entry] == [1, 2, 3, 4, 5, 6]


def test_a_stream_saved_by_epoch_gets_no_warning_about_the_disk():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(tiny.samples(4))

    with tiny.warned() as warnings:
        tiny.train(tiny.model(), FreezeTopN(2), data=Stream(), save_strategy="epoch")
    assert not warnings and folders()


def test_the_final_save_is_verified_and_recorded():
    run = tiny.train(tiny.model(), FreezeTopN(2))
    run.save_model("final")
    assert Path("final/hf_freeze.json").exists() and verify_checkpoint("final").findings == []
    run.model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(FreezeError, match="(?s)saved in final is corrupt.*non-finite"):
        run.save_model("final")


def test_reported_run_4_is_stopped_before_a_step_and_if_overruled_within_a_few():
    with pytest.raises(FreezeError, match="(?s)fp16-weights.*model.half"):
        tiny.train(tiny.model().half(), FreezeTopN(2), optim="adamw_torch")
    run = tiny.trainer(
        tiny.model().half(), FreezeTopN(2), LintConfig(ignore="fp16-weights"), optim="adamw_torch", max_steps=50
    )
    with pytest.raises(FreezeError, match="loss has been NaN or inf"):
        run.train()
    assert run.state.global_step <= 6 and tiny.losses(run)[-1] == 0


def test_masked_batches_and_scaler_skips_are_not_divergence():
    masked = [{**sample, "labels": torch.full_like(sample["labels"], -100)} for sample in tiny.samples()]
    assert tiny.train(tiny.model(), FreezeTopN(2), data=masked, max_steps=6).state.global_step == 6

    def scaled(steps, scale):
        run = tiny.trainer(tiny.model(), VerifyCheckpoints(), max_steps=steps)
        run.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16)
        run.accelerator.native_amp, run.accelerator.unscale_gradients = False, lambda *_: None
        run.model.lm_head.weight.register_hook(lambda gradient: gradient * scale(run.state.global_step))
        run.train()
        return run.accelerator.scaler.get_scale()

    assert scaled(12, lambda step: torch.inf if step < 8 else 1) == 2.0**8
    with pytest.raises(FreezeError, match="gradients have been NaN or inf"):
        scaled(100, lambda step: torch.inf)


def test_resume_takes_the_newest_sound_checkpoint():
    settings = {**SAVING, "save_total_limit": None}
    unbroken = tiny.train(tiny.model(), FreezeTopN(2), **settings)
    os.truncate("out/checkpoint-6/optimizer.pt", 100)
    rewrite(lambda tensors: tensors["lm_head.weight"][0].__setitem__(0, 0.5), "out/checkpoint-4/model.safetensors")
    with pytest.raises(FreezeError, match="Cannot resume from out/checkpoint-6"):
        tiny.train(tiny.model(), FreezeTopN(2), resume="out/checkpoint-6", **settings)
    with tiny.warned() as warnings:
        resumed = tiny.train(tiny.model(seed=9), FreezeTopN(2), resume=True, **settings)
    assert ["Skipped checkpoint-6" in warnings[0], "Skipped checkpoint-4" in warnings[1]] == [True, True]
    tiny.assert_same_weights(resumed.model, unbroken.model)


def test_true_as_a_command_line_gives_it_resumes_too():
    expected = tiny.train(tiny.model(), FreezeTopN(2), **SAVING)
    started = []
    note = tiny.on("train_begin", lambda state, **_: started.append(state.global_step))
    tiny.train(tiny.model(), FreezeTopN(2), note, resume="True", **{**SAVING, "max_steps": 7})
    assert started == [expected.state.global_step]


def test_with_no_sound_checkpoint_nothing_is_moved():
    tiny.train(tiny.model(), FreezeTopN(2), **SAVING)
    os.truncate("out/checkpoint-6/model.safetensors", 100)
    with pytest.raises(FreezeError, match="No checkpoint in out is sound"):
        tiny.train(tiny.model(), FreezeTopN(2), resume=True, **SAVING)
    assert folders() == ["checkpoint-6"]


@pytest.mark.parametrize("other", [dict(n=3), dict(n=1, also="layers.3"), dict(n=3, verify=False)])
def test_resuming_with_another_frozen_set_is_refused(other):
    tiny.train(tiny.model(), FreezeTopN(2), **SAVING)
    with pytest.raises(FreezeError, match="another frozen set.*freeze_top_layers was 2"):
        tiny.train(tiny.model(), FreezeTopN(**other), resume=True, **SAVING)


def test_so_is_freezing_a_run_that_began_without():
    tiny.train(tiny.model(), **SAVING)
    with pytest.raises(FreezeError, match="another frozen set"):
        tiny.train(tiny.model(), FreezeTopN(2), resume=True, **SAVING)


@pytest.mark.parametrize(
    ("build", "data"),
    [(lambda: tiny.model("mixtral"), None), (llava, with_images()), (lambda: tiny.with_lora(tiny.model()), None)],
)
def test_weights_that_are_saved_under_other_names_are_restored(build, data):
    settings = {**SAVING, "save_total_limit": None, "data": data}
    unbroken = tiny.train(build(), FreezeTopN(2), **settings)
    resumed = tiny.train(build(), FreezeTopN(2), resume="out/checkpoint-2", folder="again", **settings)
    tiny.assert_same_weights(resumed.model, unbroken.model)


def test_a_resume_that_restored_nothing_is_noticed():
    tiny.train(tiny.model(), FreezeTopN(2), **{**SAVING, "max_steps": 2})
    forgetful = type("Forgetful", (Trainer,), {"_load_from_checkpoint": lambda *_: None})
    with pytest.raises(FreezeError, match="were not restored"):
        tiny.train(tiny.model(), FreezeTopN(2), resume=True, kind=forgetful, **SAVING)


def test_a_disk_that_cannot_hold_the_checkpoints_is_a_warning(monkeypatch):
    tiny.train(tiny.model(), FreezeTopN(2), folder="measure", **SAVING)
    one = sum(path.stat().st_size for path in Path("measure/checkpoint-6").iterdir())
    for free, expected in ((1.5 * one, 1), (2.2 * one, 0)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: type("Usage", (), {"free": free}))
        with tiny.warned() as warnings:
            tiny.train(tiny.model(), FreezeTopN(2), folder=f"out{expected}", **SAVING)
        assert sum("disk-space" in text for text in warnings) == expected


def dying(directory, point, slim):
    """Dies in the save at step 4: after the named part of it, or on a file that may not grow."""
    os.chdir(directory)

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def arm(**_):
        if point in ("cap", "mid-write"):
            # With the signal's default action the write itself is fatal, and leaves a part of the file.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN if point == "cap" else signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        elif point == "rotation":
            shutil.rmtree = lambda path, **_: die(os.unlink(f"{path}/optimizer.pt"))
        else:
            original = getattr(run, point)
            setattr(run, point, lambda *args, **kwargs: die(original(*args, **kwargs)))

    run = tiny.trainer(tiny.model(), FreezeTopN(2, slim_checkpoints=slim), tiny.on("step_end", arm, step=4), **SAVING)
    run.train()


@pytest.mark.parametrize("slim", [False, True])
@pytest.mark.parametrize(
    "point", ["mid-write", "save_model", "_save_optimizer_and_scheduler", "_save_rng_state", "rotation", "cap"]
)
def test_a_run_that_dies_in_a_save_resumes_to_the_unbroken_weights(point, slim):
    process = two_ranks.fork(dying, os.getcwd(), point, slim)
    process.join(120)
    assert process.exitcode == {"cap": 1, "mid-write": -signal.SIGXFSZ}.get(point, -signal.SIGKILL)
    resumed = tiny.train(tiny.model(), FreezeTopN(2, slim_checkpoints=slim), resume=True, **SAVING)
    tiny.assert_same_weights(resumed.model, tiny.train(tiny.model(), FreezeTopN(2), folder="unbroken", **SAVING).model)
    assert verify_checkpoint("out").checkpoints == {"out/checkpoint-6": "ok"}


def error_of(engine, *callbacks, then=lambda run: None, **changes):
    with pytest.raises(FreezeError) as error:
        run = two_ranks.trainer(engine, load_base, FreezeTopN(2), *callbacks, **changes)
        run.train()
        two_ranks.assert_engine(run, engine)
        then(run)
    return str(error.value)


def corrupt_under(engine):
    return error_of(engine, kind=spoiling(4), **SAVING)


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


def diverging_on_one_rank():
    def poison(model, **_):
        if dist.get_rank() == 1:
            model.lm_head.register_forward_hook(lambda _m, _i, output: output * torch.nan)

    return error_of("zero2", tiny.on("step_end", poison, step=1), max_steps=30)


def test_divergence_stops_every_rank():
    tiny.saved_model()
    assert all("NaN or inf" in error for error in two_ranks.launch(diverging_on_one_rank))


def verifying_slowly():
    from hf_freeze.checkpoints.verify import Verification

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


def on_two_nodes():
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    settings = dict(folder=f"node{dist.get_rank()}", save_on_each_node=True, **SAVING)
    observe("zero2", load_base, FreezeTopN(2), **settings)


def test_node_local_disks_are_not_missing_shards():
    tiny.saved_model()
    two_ranks.launch(on_two_nodes)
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
