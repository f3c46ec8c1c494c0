"""Frozen weights are held in 16 bits with no change in the result."""

import copy
import gc
import json
import pickle
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.optim.swa_utils import AveragedModel
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.folders import SAVING
from helpers.models import from_bf16, narrow_share
from hf_freeze import FreezeTopN, freeze, plan_memory, verify_checkpoint
from hf_freeze.planning.recipes.recipe_search import RecipeSearch


@pytest.mark.parametrize(
    ("kind", "prefixes"),
    [*((kind, tiny.llama_prefix()) for kind in ("llama", "mixtral", "gemma2")), ("gpt2", ("wte", "wpe", "h.0", "h.1"))],
)
@pytest.mark.smoke
def test_frozen_matrices_are_held_in_16_bits_with_the_same_result(kind, prefixes):
    reference = tiny.train(tiny.by_hand(from_bf16(kind), *prefixes), bf16=True, **SAVING, folder="plain")
    shares = []
    watch = tiny.on("step_end", lambda model, **_: shares.append(narrow_share(model)))
    run = tiny.train(from_bf16(kind), FreezeTopN(2), watch, bf16=True, **SAVING)
    assert min(shares) > 0.9 and narrow_share(run.model) == 0
    tiny.assert_same_run(run, reference)
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-6", dtype="auto"), reference.model)
    resumed = tiny.train(from_bf16(kind), FreezeTopN(2), resume="out/checkpoint-2", bf16=True, **SAVING, folder="again")
    tiny.assert_same_weights(resumed.model, reference.model)


def t5():
    sizes = dict(d_model=32, d_ff=48, d_kv=8, num_layers=4, num_decoder_layers=4, num_heads=4, decoder_start_token_id=0)
    return transformers.AutoModelForSeq2SeqLM.from_config(tiny.config("t5", **sizes))


def deberta():
    config = tiny.config("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"])
    return transformers.AutoModelForMaskedLM.from_config(config)


@pytest.mark.parametrize("build", [t5, deberta, lambda: tiny.model("mamba")])
def test_a_model_that_reads_a_parts_weight_computes_the_same_with_or_without_autocast(build):
    def run_with(*callbacks):
        torch.manual_seed(0)
        subject, outputs = build().bfloat16().float(), []
        ids = tiny.samples(1)[0]["input_ids"][None].to(tiny.DEVICE)
        if not callbacks:
            freeze(subject, 2)
        look = tiny.on("step_end", lambda model, **_: outputs.append(type(model).forward(model, ids, labels=ids).loss))
        return tiny.train(subject, *callbacks, look, bf16=True), outputs

    (run, outputs), (reference, expected) = run_with(FreezeTopN(2)), run_with()
    tiny.assert_same_run(run, reference)
    assert outputs == expected


def test_weights_that_16_bits_would_change_are_left_alone(capsys):
    reference = tiny.train(tiny.by_hand(tiny.model(), *tiny.llama_prefix()), bf16=True)
    tiny.assert_same_run(tiny.train(tiny.model(), FreezeTopN(2), bf16=True), reference)
    assert "15 frozen matrices stay in fp32" in capsys.readouterr().err


def shares_while_training(subject, *callbacks, **changes):
    shares = []
    watch = tiny.on("step_end", lambda model, **_: shares.append(narrow_share(model)))
    return tiny.train(subject, *callbacks, watch, bf16=True, **changes), shares


def twin(**changes):
    return tiny.train(tiny.by_hand(from_bf16(), *tiny.llama_prefix()), bf16=True, folder="plain", **changes)


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="auto")


DEEP = dict(num_hidden_layers=24, use_cache=False)


@pytest.mark.parametrize("n", [23, "auto"])
@pytest.mark.parametrize("by_model_init", [False, True])
def test_the_weights_are_narrow_before_they_are_placed(n, by_model_init):
    placed, seen_at_init_end, held, settings = [], [], [], dict(bf16=True, use_cpu=True)
    counting = tiny.on("step_end", lambda model, **_: held.append(sum(weight.nbytes for weight in model.parameters())))

    class Placing(tiny.Trainer):
        def _move_model_to_device(self, model, device):
            placed.append(model.model.layers[1].mlp.up_proj.weight.dtype)
            super()._move_model_to_device(model, device)

    look = tiny.on("init_end", lambda **_: seen_at_init_end.append(len(placed)))
    made = {"model_init": lambda: from_bf16(**DEEP)} if by_model_init else {"model": from_bf16(**DEEP)}
    card = sum(weight.nbytes for weight in from_bf16(**DEEP).parameters()) - 1  # too small for the fp32 model
    callbacks = [look, FreezeTopN(n, gpu_memory=card), counting]
    run = Placing(args=tiny.arguments(**settings), train_dataset=tiny.samples(length=3), callbacks=callbacks, **made)
    run.train()
    assert placed == [torch.bfloat16] * (1 + by_model_init) and seen_at_init_end == [1]
    frozen = sum(not layer.mlp.up_proj.weight.requires_grad for layer in run.model.model.layers)
    reference = tiny.by_hand(from_bf16(**DEEP), *tiny.llama_prefix(frozen))
    tiny.train(reference, data=tiny.samples(length=3), **settings)
    assert max(held) < card and narrow_share(run.model) > 0.9
    tiny.assert_same_weights(run.model.float(), reference)


@pytest.mark.parametrize("n", [2, "auto"])
def test_evaluating_and_saving_before_training_see_the_loaded_model(n):
    run = tiny.trainer(from_bf16(), FreezeTopN(n, gpu_memory="100KB"), bf16=True)
    assert run.model.dtype == torch.float32
    run.model.save_pretrained("before")
    tiny.assert_same_weights(loaded("before"), from_bf16())
    loss = run.evaluate(tiny.samples())["eval_loss"]
    assert run.model.model.embed_tokens.weight.dtype == torch.bfloat16
    assert loss == tiny.trainer(from_bf16(), bf16=True).evaluate(tiny.samples())["eval_loss"]


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_resume_is_not_rounded_where_the_checkpoint_has_finer_frozen_weights(kind):
    unbroken = tiny.train(tiny.model(kind), FreezeTopN(2), bf16=True, **SAVING)
    resumed = tiny.train(from_bf16(kind), FreezeTopN(2), resume="out/checkpoint-2", bf16=True, folder="again", **SAVING)
    tiny.assert_same_weights(resumed.model, unbroken.model)


def test_a_second_trainer_holds_them_in_16_bits_too():
    subject = tiny.train(from_bf16(), FreezeTopN(2), bf16=True).model
    assert min(shares_while_training(subject, FreezeTopN(2))[1]) > 0.9


def left_narrow(how, monkeypatch):
    """A run after which there is no room for fp32: by the card's size, or by a real out-of-memory error."""
    convert = torch.Tensor.to

    def run_out(tensor, *args, **kwargs):
        if args == (torch.float32,) and tensor.shape == (32, 48) and not torch.is_autocast_enabled(tiny.DEVICE):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return convert(tensor, *args, **kwargs)

    with monkeypatch.context() as patch:
        fill = tiny.on("train_end", lambda **_: how == "error" and patch.setattr(torch.Tensor, "to", run_out))
        run = tiny.train(
            from_bf16(), FreezeTopN(2, gpu_memory="1KB" if how == "card" else None, lint=False), fill, bf16=True
        )
    run.remove_callback(fill)
    assert narrow_share(run.model) > 0.9
    return run


@pytest.mark.parametrize("how", ["card", "error"])
def test_with_no_room_to_widen_every_later_save_still_loads_as_fp32(how, monkeypatch, capsys):
    run, reference = left_narrow(how, monkeypatch), twin()
    assert "no room to widen" in capsys.readouterr().err
    run.model.save_pretrained("direct")
    tiny.assert_same_weights(loaded("direct"), reference.model)
    run.args.save_strategy = "steps"
    for again in (run, reference):
        again.train()
    run.save_model("final")
    for folder in ("out/checkpoint-3", "final"):
        assert json.loads(Path(folder, "config.json").read_text())["dtype"] == "float32"
        tiny.assert_same_weights(loaded(folder), reference.model)


def test_a_model_that_stays_narrow_can_be_thawed_and_trained_by_any_trainer(monkeypatch):
    models = [left_narrow("card", monkeypatch).model, twin().model]
    tiny.assert_same_run(*(tiny.train(subject.requires_grad_(True), bf16=True) for subject in models))


def test_a_narrow_model_can_be_copied_and_cast():
    subject, ids = tiny.trainer(from_bf16(), FreezeTopN(2), bf16=True).model, tiny.samples(1)[0]["input_ids"][None]
    for other in (copy.deepcopy(subject), pickle.loads(pickle.dumps(subject))):
        assert torch.equal(other.cpu()(ids).logits, from_bf16()(ids).logits)
        other.save_pretrained("copy")
        tiny.assert_same_weights(loaded("copy"), from_bf16())
    assert torch.equal(subject.cpu().bfloat16()(ids).logits, from_bf16().bfloat16()(ids).logits)
    subject.save_pretrained("cast")
    assert loaded("cast").dtype == torch.bfloat16


@pytest.mark.parametrize("made", ["before the Trainer", "after the Trainer"])
@pytest.mark.parametrize("n", [2, "auto"])
def test_an_averaged_model_goes_on_working(made, n):
    def averaged(subject, *callbacks):
        average = AveragedModel(subject) if made == "before the Trainer" else None
        run = tiny.trainer(subject, *callbacks, bf16=True)
        average = (average or AveragedModel(subject)).to(tiny.DEVICE)
        run.add_callback(tiny.on("step_end", lambda model, **_: average.update_parameters(model)))
        run.train()
        average.module.save_pretrained("average")
        return tiny.weights(loaded("average"))

    reference = averaged(tiny.by_hand(from_bf16(), *tiny.llama_prefix() if n == 2 else ()))
    tiny.assert_same_weights(averaged(from_bf16(), FreezeTopN(n, gpu_memory="80GB")), reference)


def test_a_clash_that_we_cannot_see_names_the_switch_that_ends_it():
    average = from_bf16().to(tiny.DEVICE).model.embed_tokens.weight.detach()
    update = tiny.on("step_end", lambda model, **_: average.lerp_(model.model.embed_tokens.weight, 0.1))
    with pytest.raises(RuntimeError, match="store_16bit=False .--freeze_store_16bit false"):
        tiny.train(from_bf16(), FreezeTopN(2), update, bf16=True)
    run, shares = shares_while_training(from_bf16(), FreezeTopN(2, store_16bit=False), update)
    assert max(shares) == 0
    tiny.assert_same_run(run, twin())


@pytest.mark.cpu  # it would look for a second card
def test_under_data_parallel_they_stay_in_fp32(capsys):
    arguments = tiny.arguments(bf16=True)
    arguments._n_gpu = 2  # as with two visible GPUs and no launcher
    run = tiny.Trainer(from_bf16(), arguments, train_dataset=tiny.samples(), callbacks=[FreezeTopN(2)])
    run.add_callback(tiny.on("step_end", lambda model, **_: shares.append(narrow_share(model))))
    shares = []
    run.train()
    assert isinstance(run.model_wrapped, torch.nn.DataParallel) and max(shares) == 0
    assert "for the sake of DataParallel" in capsys.readouterr().err


@pytest.mark.parametrize("adapter", [{"use_dora": True}, {"target_parameters": ["experts.gate_up_proj"]}], ids=str)
@pytest.mark.skipif(not tiny.V5, reason="transformers 4 has no fused experts")
def test_a_weight_that_an_adapter_reads_gives_the_result_that_it_does_in_fp32(adapter):
    runs = (
        tiny.train(tiny.with_lora(from_bf16("mixtral"), **adapter), FreezeTopN(1, store_16bit=narrows), bf16=True)
        for narrows in (True, False)
    )
    tiny.assert_same_run(*runs)


def planned_frozen_bytes(source, **settings):
    defaults = dict(seq_len=10, gpu_memory="80GB", gpus=1, dtype="float32", n=2)
    # The search for other recipes takes most of a plan's time, and has no part in this figure.
    with mock.patch.object(RecipeSearch, "best", return_value=[]):
        return plan_memory(source, **defaults | settings).parts["frozen_weights"]


@pytest.mark.parametrize("build", [from_bf16, tiny.model, lambda: tiny.model().half().float()])
@pytest.mark.parametrize("options", [{}, {"store_16bit": False}, {"torch_compile_backend": "eager"}])
def test_the_planner_adds_up_what_the_run_holds(build, options):
    build().save_pretrained("base")
    ours = {name: options[name] for name in options.keys() & {"store_16bit"}}
    run = tiny.trainer(build(), FreezeTopN(2, **ours), bf16=True, **{} if ours else options)
    held = sum(weight.nbytes for weight in run.model.parameters() if not weight.requires_grad)
    assert planned_frozen_bytes("base", bf16=True, **options) == held


@pytest.mark.parametrize(
    ("stored", "settings", "narrow"),
    [
        ("bfloat16", dict(bf16=True), True),
        ("float16", dict(fp16=True), True),
        ("bfloat16", dict(fp16=True), False),
        ("float16", dict(bf16=True), False),
        ("float32", dict(bf16=True), False),
        ("bfloat16", dict(bf16=True, torch_compile=True), False),
        ("bfloat16", dict(bf16=True, config={"version": 2}), True),
        ("bfloat16", dict(bf16=True, config={"version": 1}), False),
        ("bfloat16", dict(bf16=True, config={"distributed_type": "FSDP"}), False),
        (
            "bfloat16",
            dict(bf16=True, config={"num_processes": 1, "dynamo_config": {"dynamo_backend": "INDUCTOR"}}),
            False,
        ),
    ],
)
def test_without_weights_the_planner_goes_by_the_config_and_the_engine(stored, settings, narrow):
    tiny.config(dtype=stored).save_pretrained("base")
    share = planned_frozen_bytes("base", **settings) / planned_frozen_bytes("base")
    assert share == pytest.approx(0.5 if narrow else 1, abs=0.01)


@pytest.mark.parametrize(("package", "release"), [("torch", "2.7.1+cu126"), ("accelerate", "1.12.0")])
def test_fsdp2_on_older_releases_holds_them_in_fp32(package, release, monkeypatch):
    from hf_freeze import engines, versions

    real = versions.installed
    monkeypatch.setattr(versions, "installed", lambda name: release if name == package else real(name))
    monkeypatch.setattr(engines, "Fsdp2", runpy.run_module("hf_freeze.engines.fsdp")["Fsdp2"])
    tiny.config(dtype="bfloat16").save_pretrained("base")
    assert planned_frozen_bytes("base", bf16=True, config={"version": 2}) == planned_frozen_bytes("base")


@pytest.mark.smoke
def test_the_base_of_a_lora_model_is_held_in_16_bits_too():
    reference = tiny.train(tiny.by_hand(tiny.with_lora(from_bf16()), *tiny.llama_prefix()), bf16=True)
    run, shares = shares_while_training(tiny.with_lora(from_bf16()), FreezeTopN(2), **SAVING | {"max_steps": 3})
    tiny.assert_same_run(run, reference)
    assert min(shares) > 0.9 and verify_checkpoint("out").findings == []


def test_merging_an_adapter_and_resizing_are_not_rounded():
    def changed(*callbacks):
        subject = tiny.trainer(tiny.with_lora(from_bf16()), *callbacks, bf16=True).model
        torch.manual_seed(0)
        subject.resize_token_embeddings(tiny.VOCAB + 4)
        gc.collect()  # the old head is gone, and our hooks on it must not stop a copy
        copy.deepcopy(subject).merge_and_unload().save_pretrained("merged")
        return tiny.weights(loaded("merged"))

    tiny.assert_same_weights(changed(FreezeTopN(2)), changed())


def test_frozen_adapters_are_left_alone_so_that_generation_works_without_autocast():
    prompt = torch.tensor([[5, 6]], device=tiny.DEVICE)
    generate = tiny.on("step_end", lambda model, **_: model.generate(input_ids=prompt, max_new_tokens=2))
    run = tiny.train(tiny.with_lora(tiny.model().bfloat16()), FreezeTopN(2), generate, bf16=True)
    assert run.state.global_step == 3
