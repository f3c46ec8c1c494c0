"""The saving is real on real engines, and the result is that of a hand-frozen, uncheckpointed run."""

import itertools
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from helpers import lookalikes, tiny, two_ranks
from helpers.models import DEEP, llava, spaced_by_hand, with_images
from helpers.two_ranks import ENGINES, SHARDED, broken_and_unbroken, launch, load_base, observe
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint
from hf_freeze.models.tree import tensors_in

pytestmark = pytest.mark.slow
ACCUMULATING = dict(gradient_accumulation_steps=2, max_steps=2, eval_strategy="steps", eval_steps=1)


def by_hand_and_ours(engine):
    reference = observe(engine, lambda: tiny.by_hand(load_base(), *tiny.llama_prefix()), **ACCUMULATING)
    modes = ("off", "reentrant", "non-reentrant")
    return reference, [
        observe(engine, load_base, FreezeTopN(2), **ACCUMULATING, **tiny.checkpointing(m)) for m in modes
    ]


def assert_holds_only(sizes, engine, trainable, total):
    shards = 1 if engine == "ddp" else 2
    for kind, per_weight in (("adam", 2), ("masters", 1), ("gradients", 1)):
        if kind in sizes:
            assert sizes[kind] == pytest.approx(per_weight * trainable / shards, abs=64), kind
    sharded = engine.startswith(("zero3", "fsdp"))
    assert sizes["weights"] == pytest.approx(total / 2 if sharded else total, abs=64)


def counts(subject):
    trainable = sum(weight.numel() for weight in subject.parameters() if weight.requires_grad)
    return trainable, sum(weight.numel() for weight in subject.parameters())


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=[pytest.mark.smoke] * ("-" not in name)) for name in ENGINES]
)
def test_state_weights_and_report(engine):
    tiny.saved_model()
    start = tiny.by_hand(load_base(), *tiny.llama_prefix())
    trainable, total = counts(start)
    (reference, runs), (_, other_rank) = launch(by_hand_and_ours, engine)
    for run in runs:
        # FSDP1's units differ from the reference's, and with them the order of the sums in the gradient norm.
        tiny.assert_same_weights(run["weights"], reference["weights"], 1e-5 if engine == "fsdp1" else 0)
        assert run["losses"] == pytest.approx(reference["losses"], abs=1e-4 if engine == "fsdp1" else 0)
        assert_holds_only(run["sizes"], engine, trainable, total)
        for name, weight in start.named_parameters():
            assert torch.equal(run["weights"][name], weight) != weight.requires_grad, name
    report = runs[-1]["printed"]
    assert report.count(f"{trainable:,} of {total:,} parameters") == report.count("backward stopped at layer 2") == 3
    assert f"{total - trainable:,} frozen" in report and "audit-skipped" not in report
    assert "hf_freeze:" not in other_rank[-1]["printed"]


def spaced_by_hand_and_ours(engine):
    reference = observe(engine, lambda: spaced_by_hand(load_base()), **ACCUMULATING)
    return reference, [
        observe(engine, load_base, FreezeTopN(2, train_every=2), **ACCUMULATING, **tiny.checkpointing(mode))
        for mode in ("off", "reentrant", "non-reentrant")
    ]


@pytest.mark.parametrize(
    "engine", ["ddp", "zero1", "zero2", pytest.param("zero3", marks=pytest.mark.smoke), "fsdp2", "fsdp1"]
)
def test_spaced_layers(engine):
    tiny.saved_model(**DEEP)
    reference, runs = launch(spaced_by_hand_and_ours, engine)[0]
    for run in runs:
        tiny.assert_same_weights(run["weights"], reference["weights"], 1e-5 if engine == "fsdp1" else 0)
        assert_holds_only(run["sizes"], engine, *counts(spaced_by_hand(load_base())))
    assert runs[-1]["printed"].count("backward stopped at layer 3") == 3


def gathered_elements(engine, mode):
    """Elements gathered in each phase of a run, counted at the collective itself."""
    phase, counted = ["start"], {}

    class Phased(tiny.Trainer):
        def compute_loss(self, *args, **kwargs):
            phase[0] = "forward"
            loss = super().compute_loss(*args, **kwargs)
            phase[0] = "backward"
            return loss

    def counting(original, *args, **kwargs):
        output = next(tensors_in((args, kwargs)))
        if output.is_floating_point():
            counted[phase[0]] = counted.get(phase[0], 0) + output.numel() * (2 if original is by_list else 1)
        return original(*args, **kwargs)

    by_list = dist.all_gather
    for name in ("all_gather", "all_gather_into_tensor", "all_gather_single"):
        if hasattr(dist, name):
            setattr(dist, name, partial(counting, getattr(dist, name)))
    run = two_ranks.trainer(
        engine, load_base, FreezeTopN(3), kind=Phased, max_steps=1, logging_steps=9, **tiny.checkpointing(mode)
    )
    counted.clear()
    run.train()
    two_ranks.assert_engine(run, engine)
    return counted


@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "fsdp1"])
@pytest.mark.parametrize("mode", ["off", "reentrant", "non-reentrant"])
def test_the_prefix_is_gathered_once_and_never_in_backward(engine, mode):
    tiny.saved_model()
    trainable, total = counts(tiny.by_hand(load_base(), *tiny.llama_prefix(3)))
    counted = launch(gathered_elements, engine, mode)[0]
    assert counted["forward"] == pytest.approx(total, abs=64)
    # Recomputing a trainable layer may gather it once more; one frozen layer on top would pass this bound.
    layer = sum(weight.numel() for weight in load_base().model.layers[0].parameters())
    assert counted["backward"] <= trainable + 64 + (layer if mode != "off" and engine == "zero3" else 0)
    # DeepSpeed gathers each trainable weight once to hook it.
    assert counted.get("start", 0) < 64 + (trainable if engine == "zero3" else 0)


@pytest.mark.parametrize(
    ("engine", "changes", "verdict"),
    [
        *((engine, {}, "ok") for engine in ENGINES if engine != "fsdp1"),
        ("zero3", {"bf16": True}, "ok"),
        ("zero3", {"gather": False}, "needs-consolidation"),
        ("fsdp2", {"bf16": True}, "ok"),
        ("fsdp2", SHARDED, "needs-consolidation"),
        ("fsdp1", SHARDED, "needs-consolidation"),
    ],
)
def test_resume_ends_as_an_unbroken_run_and_every_save_verifies(engine, changes, verdict):
    tiny.saved_model()
    unbroken, resumed = launch(broken_and_unbroken, engine, changes)[0]
    tiny.assert_same_weights(resumed["weights"], unbroken["weights"])
    report = verify_checkpoint("out", base="base")
    assert list(report.checkpoints.values()) == [verdict, verdict], report.findings
    assert tiny.codes(report.findings) <= {"needs-consolidation"}


def saved_by(engine, name, n):
    return observe(
        engine,
        lookalikes.qwen if name == "qwen1" else load_base,
        FreezeTopN(n),
        max_steps=1,
        **tiny.checkpointing("default"),
    )


@pytest.mark.parametrize("name", ["qwen1", "qwen2", "mixtral"])
@pytest.mark.parametrize("n", [2, 3])
def test_reported_run_1_saves_what_the_counts_predict(name, n):
    if name == "qwen1":
        start = tiny.by_hand(lookalikes.qwen(), "wte", *(f"h.{index}" for index in range(n)))
    else:
        tiny.saved_model(kind=name)
        start = tiny.by_hand(load_base(), *tiny.llama_prefix(n))
    run = launch(saved_by, "zero3", name, n)[0]
    assert_holds_only(run["sizes"], "zero3", *counts(start))
    assert f"backward stopped at layer {n}" in run["printed"]


def with_fsdp_config(engine, options, keep=()):
    try:
        return observe(engine, load_base, FreezeTopN(2, keep=keep), fsdp_config=options, max_steps=1)
    except FreezeError as error:
        return str(error)


@pytest.mark.parametrize(
    ("engine", "options", "code"),
    [
        ("fsdp2", {"transformer_layer_cls_to_wrap": ["LlamaMLP"]}, "fsdp-wrap"),
        ("fsdp1", {"transformer_layer_cls_to_wrap": ["LlamaMLP"]}, "fsdp-wrap"),
        ("fsdp1", {"use_orig_params": False}, "fsdp-flat"),
    ],
)
def test_an_fsdp_set_up_that_saves_nothing_is_mended(engine, options, code):
    tiny.saved_model()
    run = launch(with_fsdp_config, engine, options)[0]
    assert f"note [{code}]" in run["printed"]
    assert_holds_only(run["sizes"], engine, *counts(tiny.by_hand(load_base(), *tiny.llama_prefix())))


@pytest.mark.parametrize(("engine", "code"), [("fsdp2", "fsdp-wrap"), ("fsdp1", "fsdp-flat")])
def test_one_that_cannot_be_mended_stops_with_the_fix(engine, code):
    tiny.saved_model()
    options = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 10**9}
    for error in launch(with_fsdp_config, engine, options):
        assert f"[{code}]" in error and "LlamaDecoderLayer" in error


def test_fsdps_own_activation_checkpointing():
    tiny.saved_model()
    run = launch(with_fsdp_config, "fsdp2", {"activation_checkpointing": True})[0]
    assert "backward stopped at layer 2" in run["printed"]


def with_everything_in_the_optimizer():
    class Greedy(tiny.Trainer):
        def create_optimizer(self):
            self.model.requires_grad_(True)
            return super().create_optimizer()

    with pytest.raises(FreezeError) as error:
        observe("zero2", load_base, FreezeTopN(2), kind=Greedy)
    return str(error.value)


def test_frozen_weights_in_the_partitions_stop_the_run():
    tiny.saved_model()
    for error in launch(with_everything_in_the_optimizer):
        assert "ZeRO-2 keeps gradients and optimizer state for 19 frozen tensors" in error


def twice_with_model_init(engine):
    run = two_ranks.trainer(engine, load_base, FreezeTopN(2), max_steps=1)
    run.model_init = load_base
    for _ in range(2):
        run.train()
    two_ranks.assert_engine(run, engine)
    return two_ranks.printed()


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_each_model_of_a_search_is_frozen(engine):
    tiny.saved_model()
    assert launch(twice_with_model_init, engine)[0].count("backward stopped at layer 2") == 2


def with_moved_internals():
    def rename(**_):
        optimizer = run.model_wrapped.optimizer
        optimizer.renamed = vars(optimizer).pop("bit16_groups")

    def rename_back(**_):
        run.model_wrapped.optimizer.bit16_groups = run.model_wrapped.optimizer.renamed

    run = two_ranks.trainer(
        "zero2", load_base, FreezeTopN(2), tiny.on("train_begin", rename), tiny.on("epoch_begin", rename_back)
    )
    with tiny.warned() as texts:
        run.train()
    assert not texts
    return two_ranks.printed(), run.state.global_step


def test_an_audit_that_cannot_run_says_so_and_stops_nothing():
    tiny.saved_model()
    (printed, steps), _ = launch(with_moved_internals)
    assert steps == 3 and "note [audit-skipped] The audit of ZeRO-2 could not run" in printed


def failing_on_rank_1():
    thaw = tiny.on("train_begin", lambda model, **_: model.model.layers[0].requires_grad_(dist.get_rank() == 1))
    with pytest.raises(FreezeError) as error:
        observe("ddp", load_base, FreezeTopN(2), thaw)
    return str(error.value)


def test_a_failure_on_one_rank_stops_both():
    tiny.saved_model()
    assert all("frozen-gradient" in error for error in launch(failing_on_rank_1, timeout=90))


def routed_apart(engine, mode):
    """Rank 0 sends every token to the first two experts, and rank 1 to the last three."""
    original = torch.topk

    def topk(scores, k, *args, **kwargs):
        allowed = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]][dist.get_rank()], device=scores.device).bool()
        indices = original(scores.masked_fill(~allowed, -torch.inf), k, *args, **kwargs)[1]
        return scores.gather(-1, indices), indices

    torch.topk = topk
    run = two_ranks.trainer(engine, load_base, FreezeTopN(2), **tiny.checkpointing(mode))
    run.train()
    two_ranks.assert_engine(run, engine)
    leaves = [name for name, module in run.model.named_modules() if getattr(module, "_z3_leaf", False)]
    return two_ranks.whole_weights(run), leaves


@pytest.mark.parametrize(
    ("kind", "engine"),
    [("olmoe", "zero3"), *(("mixtral", name) for name in ("zero1", "zero2", "zero3", "fsdp2", "ddp"))],
)
@pytest.mark.smoke
def test_ranks_on_different_experts_stay_in_step(kind, engine):
    tiny.saved_model(kind=kind)
    (weights, leaves), (other_weights, _) = launch(routed_apart, engine, "non-reentrant", timeout=90)
    tiny.assert_same_weights(weights, other_weights)
    if engine == "zero3":
        assert [name.split(".")[2] for name in leaves] == list("0123") and {name.count(".") for name in leaves} == {3}
    if kind == "mixtral" and engine != "ddp":
        # DDP with unused parameters allowed is the one engine that needs no help, so it is the reference.
        expected = launch(routed_apart, "ddp", "off")[0][0]
        tiny.assert_same_weights(weights, expected, 1e-4)


def lora_under_zero3(mode):
    def load():
        return (
            tiny.with_lora(lookalikes.chatglm(), ["query_key_value"]) if mode == "off" else tiny.with_lora(load_base())
        )

    warnings.simplefilter("ignore")
    settings = dict(max_steps=4, save_strategy="steps", save_steps=2, **tiny.checkpointing(mode))
    start = tiny.weights(load())
    unbroken = observe("zero3-late", load, FreezeTopN(2), **settings)
    resumed = observe("zero3-late", load, FreezeTopN(2), resume="out/checkpoint-2", folder="again", **settings)
    return start, unbroken, resumed


@pytest.mark.parametrize("mode", ["off", "reentrant"])
@pytest.mark.smoke
def test_reported_run_2_lora_under_zero3(mode):
    tiny.saved_model()
    start, run, resumed = launch(lora_under_zero3, mode)[0]
    for name, weight in start.items():
        learns = "lora_" in name and ("layers.2" in name or "layers.3" in name)
        assert torch.equal(run["weights"][name], weight) != learns, name
    assert "backward stopped at layer 2" in run["printed"]
    tiny.assert_same_weights(resumed["weights"], run["weights"])
    saved = load_file("out/checkpoint-4/adapter_model.safetensors")
    assert len(saved) == sum("lora_" in name for name in start)
    assert verify_checkpoint("out").verdict == "ok"


def lora_with_reentrant_checkpoints(searching):
    def load():
        return tiny.with_lora(load_base())

    reference = observe("ddp", lambda: tiny.by_hand(load(), *tiny.llama_prefix()))
    settings = dict(ddp_find_unused_parameters=searching, **tiny.checkpointing("reentrant"))
    return reference, observe("ddp", load, FreezeTopN(2), **settings)


@pytest.mark.parametrize("searching", [None, True])
def test_lora_under_ddp_with_reentrant_checkpoints_is_not_marked_ready_twice(searching):
    tiny.saved_model()
    reference, run = launch(lora_with_reentrant_checkpoints, searching)[0]
    tiny.assert_same_weights(run["weights"], reference["weights"])


def with_images_on_some_ranks(engine, keep=()):
    def collate(batch):
        """In turn on rank 0 alone, on rank 1 alone, and on neither."""
        batch = tiny.transformers.default_data_collator(batch)
        if next(turns) % 3 == dist.get_rank():
            return batch
        ids = batch["input_ids"].clamp(max=tiny.VOCAB - 2)
        return {"input_ids": ids, "labels": ids}

    def load():
        return tiny.transformers.LlavaForConditionalGeneration.from_pretrained("base")

    turns = itertools.count()
    # A large epsilon, or Adam would magnify what stock engines differ by in a gradient near zero.
    run = two_ranks.trainer(engine, load, FreezeTopN(2, keep=keep), data=with_images(), adam_epsilon=1e-4)
    run.data_collator = collate
    try:
        run.train()
    except FreezeError as error:
        return str(error)
    two_ranks.assert_engine(run, engine)
    return two_ranks.whole_weights(run)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "fsdp1"])
def test_images_on_some_ranks_only_do_not_hang_a_frozen_tower(engine):
    llava().save_pretrained("base")
    expected = launch(with_images_on_some_ranks, "ddp")[0]
    tiny.assert_same_weights(launch(with_images_on_some_ranks, engine, timeout=90)[0], expected, 3e-4)


def test_images_on_some_ranks_only_name_a_projector_that_trains():
    llava().save_pretrained("base")
    for error in launch(with_images_on_some_ranks, "zero3", "multi_modal_projector", timeout=90):
        assert "Only some ranks have an input for model.multi_modal_projector" in error
