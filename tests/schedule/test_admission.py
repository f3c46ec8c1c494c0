"""Batches are reordered only where all the code is known. Any other run is right too, and says why it is slow."""

import sys
from functools import partial, wraps
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from helpers import tiny, users_code
from helpers.models import llava, with_images
from helpers.streaming import ACCUMULATING, CHECKPOINTING, assert_close, lora, run_both, streamed, train
from hf_freeze import FreezeTopN
from hf_freeze.models.known_code import unknown_code

SHORT = dict(max_steps=2)
ENUMERATED = list(enumerate(tiny.samples(8)))


def the_note(capsys):
    """The one note on why each layer is loaded as it is called, with its cure."""
    before, note = capsys.readouterr().err.split("loaded as it is called")
    return note.partition("hf_freeze:")[0]


@pytest.mark.parametrize("loss", users_code.LOSSES)
def test_a_loss_of_the_users_own_gets_the_resident_gradients(loss, capsys):
    run, twin = run_both(lora(), kind=users_code.trainer_with(users_code.LOSSES[loss]), **SHORT)
    assert_close(run, twin)
    note = the_note(capsys)
    assert "compute_loss is code of your own" in note and "can be Trainer's compute_loss_func" in note


def first_mlp(subject):
    return subject.base_model.model.model.layers[1].mlp


def with_change(change):
    def build():
        subject = load()
        change(subject)
        return subject

    load = lora()
    return build, {}


def with_own_module(subject):
    first_mlp(subject).act_fn = type("Own", (torch.nn.SiLU,), {})()


def with_wrapper_behind_a_librarys(subject):
    forward = first_mlp(subject).forward
    first_mlp(subject).forward = torch.enable_grad()(wraps(forward)(lambda hidden: 2 * forward(hidden)))


def with_gradient_hook(subject):
    next(weight for weight in subject.parameters() if weight.requires_grad).register_hook(lambda g: g / g.norm())


def sharing_keys_and_values(subject):
    subject.config.num_kv_shared_layers = 2


class ClippingEachBatch(Trainer):
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return loss


class WithLossPutOn(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.compute_loss = partial(users_code.LOSSES["edits its batch"], self)


class WithLossFunctionThatTakesGradients(Trainer):
    def __init__(self, *args, **kwargs):
        def weighed(output, labels, **_):
            loss = users_code.loss_of_logits(output, labels)
            weights = [weight for weight in holder["model"].parameters() if weight.requires_grad]
            return loss * torch.autograd.grad(loss, weights, retain_graph=True)[0].norm()

        super().__init__(*args, compute_loss_func=weighed, **kwargs)
        holder = {"model": self.model}


def doubling_the_scale(model, **_):
    model.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"] *= 2


NOT_ADMITTED = {
    "test_admission.Own": lambda: with_change(with_own_module),
    "test_admission.<lambda>": lambda: with_change(lambda m: first_mlp(m).register_forward_hook(lambda *_: None)),
    "the model runs code of your own": lambda: with_change(with_wrapper_behind_a_librarys),
    "hook or wrapper": lambda: with_change(with_gradient_hook),
    "reuse the keys and values": lambda: with_change(sharing_keys_and_values),
    "training_step is code of your own": lambda: (lora(), {"kind": ClippingEachBatch}),
    "compute_loss is code of your own": lambda: (lora(), {"kind": WithLossPutOn}),
    "can reach the model": lambda: (lora(), {"kind": WithLossFunctionThatTakesGradients}),
    "has on_substep_end": lambda: (lora(), {"callbacks": [tiny.on("substep_end", doubling_the_scale)]}),
    "given embeddings": lambda: (lambda: tiny.with_lora(llava()), {"data": with_images(), "collator": None}),
}


@pytest.mark.parametrize("cause", NOT_ADMITTED)
def test_with_other_code_each_micro_batch_goes_by_itself_and_one_note_says_why(cause, capsys):
    build, changes = NOT_ADMITTED[cause]()
    run, twin = run_both(build, **changes, **SHORT)
    assert_close(run, twin)
    assert cause in the_note(capsys) and run.passes[-1] >= 2 * 3


def test_a_method_that_is_patched_on_trainers_class_is_not_known(monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "compute_loss", users_code.LOSSES["edits its batch"])
    assert_close(*run_both(lora(), **SHORT))
    assert "compute_loss is code of your own" in the_note(capsys)


@pytest.mark.parametrize("place", ["attention", "a function of the model's module"])
def test_a_function_that_is_given_to_the_library_is_not_known(place, monkeypatch, capsys):
    usual = ALL_ATTENTION_FUNCTIONS["sdpa"], modeling_llama.apply_rotary_pos_emb
    if place == "attention":
        monkeypatch.setitem(
            ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", lambda *args, **kwargs: usual[0](*args, **kwargs)
        )
    else:
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: usual[1](*args))
    assert_close(*run_both(lora(), **SHORT))
    assert "test_admission.<lambda>" in the_note(capsys)


@pytest.mark.skipif(not tiny.V5, reason="on transformers 4, stock Trainer fails for aLoRA under checkpointing")
@pytest.mark.parametrize(("n", "options"), [(0, {}), (3, {"cache_dir": "cache"})])
def test_an_adapter_that_takes_an_input_of_each_batch_trains_and_evaluates_as_in_a_stock_trainer(n, options, capsys):
    rows = [
        {**row, "input_ids": row["input_ids"].index_fill(0, torch.tensor(index % 7), 2)} for index, row in ENUMERATED
    ]
    build = lora(task_type="CAUSAL_LM", alora_invocation_tokens=[2])
    settings = {
        **ACCUMULATING,
        **CHECKPOINTING,
        **SHORT,
        "data": rows,
        "collator": None,
        "per_device_eval_batch_size": 2,
    }
    stock = train(tiny.by_hand(build(), *tiny.llama_prefix(n)), **settings)
    with tiny.warned():
        run = train(build(), streamed(n, **options), **settings)
    assert_close(run, stock)
    for trained in (run, stock):
        trained.model.gradient_checkpointing_disable()  # or PEFT refuses a second call with no backward
    assert run.evaluate(rows)["eval_loss"] == pytest.approx(stock.evaluate(rows)["eval_loss"], abs=1e-6)
    assert "a hook gives the layers an input of each batch" in capsys.readouterr().err


class WithOwnOptimizerAndLog(Trainer):
    def create_optimizer(self, *args):
        return super().create_optimizer(*args)

    def log(self, logs, *args):
        super().log(self.with_more(logs), *args)

    def with_more(self, logs):
        return {**logs, "more": 1}


@pytest.mark.parametrize("kind", [WithOwnOptimizerAndLog, users_code.WithLossFunction])
def test_code_that_runs_apart_from_the_batches_or_sees_only_logits_is_admitted(kind, capsys):
    run, twin = run_both(lora(), kind=kind, **SHORT)
    assert_close(run, twin)
    assert run.passes[-1] <= 2 and "loaded as it is called" not in capsys.readouterr().err


def test_a_hook_that_comes_and_goes_in_mid_run_ends_the_sweeps_for_that_long():
    def switch(model, state, **_):
        if state.global_step == 1:
            handles.append(first_mlp(model).register_forward_hook(lambda _m, _i, output: 3 * output))
        elif state.global_step == 2:
            handles.pop().remove()

    handles = []
    run, twin = run_both(lora(), callbacks=[tiny.on("step_end", switch)])
    assert_close(run, twin)
    assert [passes > 3 for passes in run.passes] == [False, True, False, False]


def test_a_run_with_dropout_that_is_not_admitted_is_the_resident_run_and_resumes_exactly():
    build, twice = lora(lora_dropout=0.3), users_code.trainer_with(users_code.LOSSES["calls twice"])
    settings = {**ACCUMULATING, **CHECKPOINTING, "kind": twice, "max_steps": 3}
    whole = train(build(), streamed(0), save_strategy="steps", save_steps=2, **settings)
    resumed = train(build(), streamed(0), resume="out/checkpoint-2", folder="again", **settings)
    tiny.assert_same_weights(resumed.model, whole.model)
    assert_close(whole, train(build(), FreezeTopN(0, lint=False), **settings))


PUBLISHED_CODE = """
from transformers.models.llama import modeling_llama as llama

shared = {}


class Embedding(llama.nn.Embedding):
    def forward(self, ids):
        output = super().forward(ids)
        shared["mean"] = output.detach().mean()
        return output


class Mlp(llama.LlamaMLP):
    def forward(self, hidden):
        output = super().forward(hidden)
        if self.config.habit == "shares":
            return output + 100 * shared["mean"]
        if self.config.habit == "keeps":
            shared[id(self)] = output.square().mean()
        return output


class Published(llama.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.__class__ = Embedding
        for layer in self.model.layers:
            layer.mlp.__class__ = Mlp

    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
        if self.config.habit == "keeps":
            output.loss = output.loss + 1e4 * shared[id(self.model.layers[2].mlp)]
        return output
"""


@pytest.mark.parametrize(("habit", "cause"), [("none", None), ("shares", "another result"), ("keeps", "keep a result")])
def test_a_models_published_code_is_admitted_by_the_control_pass(habit, cause, monkeypatch, capsys):
    def build():
        return tiny.with_lora(AutoModelForCausalLM.from_pretrained("base", trust_remote_code=True))

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").resolve()))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)
    tiny.saved_model(habit=habit, auto_map={"AutoModelForCausalLM": "published.Published"})
    Path("base/published.py").write_text(PUBLISHED_CODE)
    run, twin = run_both(build, **SHORT)
    assert_close(run, twin)
    assert cause in the_note(capsys) if cause else run.passes[-1] <= 2


def test_a_kernel_from_the_hubs_cache_is_known(monkeypatch):
    kernel = type(sys)("norm_1a2b")
    exec("def forward(module, hidden): return hidden", vars(kernel))
    monkeypatch.setitem(sys.modules, kernel.__name__, kernel)
    assert unknown_code([kernel.forward]) == "norm_1a2b.forward"
    kernel.__file__ = "hub/kernels--lab--norm/snapshots/1/build/__init__.py"
    assert unknown_code([kernel.forward]) is None
