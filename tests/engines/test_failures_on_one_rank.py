"""A failure of ours on one rank of two: a check's is one line and both go on; any other stops both. None waits."""

import ast
import re
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch.distributed as dist

from helpers import tiny, two_ranks
from helpers.models import from_bf16
from helpers.streaming import streamed
from hf_freeze import FreezeTopN

pytestmark = pytest.mark.slow
TOLERATING = ("tolerating_failure", "tolerating_together", "result_on_all_or_none")
# For each place where a failure is tolerated, the start of its line, and the functions to break. Where the place
# communicates, one comes before its exchange and one after.
TOLERATED = {
    "The lint": ["trainer.advice.tell_findings"],
    "The lint of the scheduler": ["trainer.advice.schedule_rules.decay_length"],
    "The prediction of memory": ["planning.live_planner.LivePlanner.take_prediction"],
    "The summary": ["trainer.summary.RunSummary._peaks", "trainer.summary.spans"],
    "Logging the speed and the memory": ["trainer.summary.RunSummary.add_to_log"],
    "The report": ["trainer.setup.describe", "trainer.setup.no_layer_trains"],
    "The search for parts that the engine must know": ["trainer.setup.model_parts"],
    "The search for experts": ["trainer.steps.find_expert_blocks"],
    "The search for tokens that cannot be learnt": [
        "freezing.new_tokens.copy_columns",
        "freezing.token_needs.placeholders",
        "freezing.token_needs.TokenNeeds.count",
        "trainer.tokens.TokenWatch._unsettled",
    ],
    "The search for weights that a save would lose": ["trainer.saved_whole.offloaded_trainable"],
    "The audit": ["trainer.steps.audit_engine", "trainer.steps.GradientAudit"],
    "The audit of the first gradients": [
        "trainer.steps.GradientAudit.finish",
        "trainer.steps.GradientAudit._stopping_point",
    ],
    "The prefix cache, or sharing a layer's copy among batches,": [
        "trainer.schedule_steps.CacheStore",
        "trainer.schedule_steps.CachedPrefix",
    ],
    "Keeping a batch in the prefix cache": ["schedule.cache.PrefixCache.keep"],
    "The last check of the prefix cache": ["schedule.weight_watch.WeightWatch.have_changed"],
    "Slimming the checkpoints": ["trainer.slim.why_not_slim"],
    "Linking to the resumed checkpoint": ["trainer.slim.matches_in_order"],
    "Reading the frozen shards": ["checkpoints.saving.slim_saves._digest"],
    "Working out the size of a checkpoint": ["trainer.saves.DiskSpace"],
    "The check of the disk": ["trainer.saves.DiskSpace.check"],
    "Comparing saves with the model in memory": [
        "trainer.managed.ExpectedWeights",
        "trainer.save_checks.take_fingerprints",
        "checkpoints.verifying.fingerprints.Fingerprint",
    ],
    "Sharing the check of a save among the ranks": ["checkpoints.verifying.fresh_save.FilesBefore.new_tensor_files"],
    "The check of out": ["trainer.save_checks.verify_and_record"],
    "The check against config.json": ["checkpoints.verifying.verify.Verification.misfits_with_config"],
    "Writing hf_freeze.json": ["checkpoints.records.record.asdict"],
    "Stamping the saved weights": ["checkpoints.verifying.fresh_save.stamps_of"],
    "Describing the run": ["trainer.recording._with_the_model"],
    "Noting which run this is": ["trainer.recording.saves_in"],
    "The check of the resume": ["trainer.resume.Resume._not_restored"],
    "The watch for divergence": ["checkpoints.verifying.divergence.DivergenceWatch._count"],
    "The report of the resume": ["trainer.resume_report.judge_resume", "trainer.resume_report.tell_findings"],
    "The check of the data": [
        "trainer.data_watch._causal_language_model",
        "trainer.data_watch.samples_in",
        "trainer.data_watch.judge_data",
        "trainer.data_watch.tell_findings",
    ],
    "The check that the save can be served": ["trainer.final_saves.check_serving"],
}
SHARING_COPIES = "sharing a layer's copy among batches"
# The run below does not pass these. One follows an error, and test_lazy_weights.py breaks the other.
NOT_IN_THE_RUN = {"Our advice on this error", "Leaving the weights in their files"}
# Only the rank that saves comes by these.
ON_THE_FIRST_RANK = {"The check of out", "The check against config.json", "Writing hf_freeze.json"}
ON_THE_FIRST_RANK |= {"Describing the run", "Noting which run this is", "Stamping the saved weights"}
ON_THE_FIRST_RANK |= {"Reading the frozen shards", "Linking to the resumed checkpoint"}
ON_THE_FIRST_RANK |= {"The check of the data", "The check that the save can be served"}


def test_the_table_has_every_place_where_a_failure_is_tolerated():
    places = []
    for path in (tiny.ROOT / "hf_freeze").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(TOLERATING) and path.name != "ranks.py":
                places.append(node.args[0])
    literal = {place.value for place in places if isinstance(place, ast.Constant)}
    computed = {ast.unparse(place) for place in places if not isinstance(place, ast.Constant)}
    in_the_table = {"COMPARISON", "SEARCH", "_CHECK", "f'The check of {folder}'", "f'Writing {RECORD_NAME}'"}
    assert computed == in_the_table | {"f'Leaving {name} in its file'"}
    assert literal - NOT_IN_THE_RUN < TOLERATED.keys()
    assert len(literal - NOT_IN_THE_RUN) + len(in_the_table) == len(TOLERATED)


class OwnScheduler(tiny.Trainer):
    def create_scheduler(self, *args, **kwargs):
        return super().create_scheduler(*args, **kwargs)


def resumed_and_saved(engine, resume="first/checkpoint-1", **changes):
    """A run that passes every place. Gives its weights."""
    freezing = FreezeTopN(2, slim_checkpoints=True, cache_dir="cache")
    settings = dict(save_strategy="steps", save_steps=1, max_steps=2, kind=OwnScheduler, **changes)
    run = two_ranks.trainer(engine, two_ranks.load_base, freezing, **settings)
    run.train(resume_from_checkpoint=resume)
    run.save_model()
    return two_ranks.whole_weights(run)


def broken(function, on_rank):
    if dist.get_rank() != on_rank:
        return nullcontext()
    return mock.patch(f"hf_freeze.{function}", side_effect=ZeroDivisionError("planted"))


def with_each_failure(engine, places):
    resumed_and_saved(engine, resume=None, folder="first")
    expected, lines = resumed_and_saved(engine, folder="sound"), {}
    for place in places:
        for function in TOLERATED[place]:
            said_before = len(two_ranks.printed())
            with broken(function, on_rank=0 if place in ON_THE_FIRST_RANK else 1):
                # A slim checkpoint's frozen weights are restored by these names, and that may not fail quietly.
                afresh = {"resume": None} if function.endswith("ExpectedWeights") else {}
                tiny.assert_same_weights(resumed_and_saved(engine, **afresh), expected, 1e-5)
            lines[place, function] = re.findall(r".*planted.*", two_ranks.printed()[said_before:])
            dist.barrier()
            shutil.rmtree("out", ignore_errors=True)
            dist.barrier()
    return lines


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_a_check_that_fails_on_one_rank_is_reported_and_both_finish_with_the_same_weights(engine):
    from_bf16(tie_word_embeddings=True).save_pretrained("base")
    # DeepSpeed makes the scheduler itself.
    places = [place for place in TOLERATED if engine == "ddp" or "scheduler" not in place]
    first, second = two_ranks.launch(with_each_failure, engine, places, timeout=400, collective_timeout=30)
    unreported = [key for key in first if not any(f"] {key[0]}" in line for line in first[key] + second[key])]
    assert not unreported


def streamed_without_sweeps():
    def weights_with(freezing):
        settings = dict(gradient_accumulation_steps=2, optim="sgd", **tiny.checkpointing("default"))
        run = two_ranks.trainer("ddp", lambda: tiny.with_lora(two_ranks.load_base()), freezing, **settings)
        run.train()
        return tiny.weights(run.model)

    with broken("trainer.schedule_steps.Sweeps", on_rank=1):
        tiny.assert_same_weights(weights_with(streamed(0)), weights_with(FreezeTopN(0)), 1e-6)
    return two_ranks.printed()


def test_if_one_rank_cannot_sweep_both_copy_for_each_micro_batch():
    tiny.saved_model()
    assert SHARING_COPIES in "".join(two_ranks.launch(streamed_without_sweeps, collective_timeout=30))


NOT_TOLERATED = [
    "trainer.setup.freeze_weights",
    "storage.held_weights.HeldWeights.apply",
    "engines.base.Engine.prepare",
    "trainer.steps.BackwardStop",
    "trainer.resume.has_keys_under_other_names",
    "storage.held_weights.HeldWeights.restore_dtypes",
    "trainer.saves.FilesBefore",
    "trainer.saves.verify_save",
    "storage.streamed_model._origin",
    "storage.pinning.Pinning.choose",
]


def with_each_fatal_failure():
    def trainer(**changes):
        saving = dict(save_strategy="steps", save_steps=1, max_steps=2, **changes)
        return two_ranks.trainer("ddp", two_ranks.load_base, FreezeTopN(2, stream_weights=True), **saving)

    trainer(folder="first").train()
    for function in NOT_TOLERATED:
        run = trainer()
        with broken(function, on_rank=1), pytest.raises(Exception, match="planted"):
            run.train("first/checkpoint-1")
    run = trainer(eval_strategy="steps", load_best_model_at_end=True)
    with broken("trainer.resume.has_keys_under_other_names", on_rank=1), pytest.raises(Exception, match="planted"):
        run.train()


def test_a_step_that_fails_on_one_rank_raises_on_both():
    tiny.saved_model()
    two_ranks.launch(with_each_fatal_failure, collective_timeout=30)
