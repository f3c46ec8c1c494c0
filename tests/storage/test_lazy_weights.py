"""A lazy weight takes no memory, and whatever reads it outside streaming gets its true value."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import hf_freeze
from helpers import tiny
from helpers.checkpoints_to_convert import MODELS, counting_reads, saved
from hf_freeze import FreezeTopN
from hf_freeze.models.lazy_weight import is_lazy
from hf_freeze.models.patching import active_patches

needs_v5 = pytest.mark.skipif(not tiny.V5, reason="transformers 4 converts nothing that can wait")
IDS = torch.tensor([[5, 6, 7, 8]])


def lazy_names(subject):
    return {name for name, weight in subject.named_parameters() if is_lazy(weight)}


def experts_of(subject, layer=1):
    return subject.model.layers[layer].mlp.experts


@pytest.mark.smoke
def test_it_leaves_no_patch_behind_and_can_be_nested():
    load, before = saved("cast"), active_patches()
    with hf_freeze.lazy_weights():
        subject = load()
    assert active_patches() == before and bool(lazy_names(subject)) == tiny.V5
    tiny.assert_same_weights(subject, load(lazily=False))


@needs_v5
@pytest.mark.parametrize("form", sorted(MODELS.keys() - {"nf4"}))
def test_loading_reads_no_converted_weight_and_a_forward_pass_gets_the_same_bits(form):
    load = saved(form)
    with counting_reads() as reads:
        subject = load()
        subject.state_dict(), subject.num_parameters(), subject.dtype, subject.device, repr(subject)
    stacked = {name for name, weight in subject.named_parameters() if name.endswith("_proj") and weight.ndim == 3}
    assert not reads and stacked and stacked <= lazy_names(subject)
    with torch.no_grad():
        assert torch.equal(subject(IDS).logits, load(lazily=False)(IDS).logits)
    tiny.assert_same_weights(load(), load(lazily=False))


def pickled(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


READS = {
    "sum": lambda weight: weight.detach().sum(),
    "clone": lambda weight: weight.detach().clone(),
    "cast": lambda weight: weight.detach().double(),
    "stack": lambda weight: torch.stack([weight.detach(), weight.detach()]),
    "source of a copy": lambda weight: torch.empty(weight.shape).copy_(weight.detach()),
    "deepcopy": lambda weight: copy.deepcopy(weight).detach() + 0,
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "torch.save": lambda weight: pickled({"weight": weight.detach()})["weight"],
    "torch.tensor": lambda weight: torch.tensor(weight.detach()),
    "as_tensor": lambda weight: torch.as_tensor(weight.detach(), dtype=torch.float64),
    "tolist": lambda weight: torch.tensor(weight.detach().tolist()),
}
WRITES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "through data": lambda weight: weight.data.add_(1),
    "through a view": lambda weight: weight.detach()[1].t().zero_(),
    "an element": lambda weight: weight.detach().__setitem__((0, 1, 2), 3.0),
    "through numpy": lambda weight: weight.detach().numpy().fill(2),
    "out=": lambda weight: torch.neg(torch.ones(weight.shape), out=weight.detach()),
    "new data": lambda weight: setattr(weight, "data", weight.detach() * 3),
    "an initializer": lambda weight: nn.init.constant_(weight, 0.5),
    "a copy": lambda weight: weight.detach().copy_(torch.ones(weight.shape)),
    "foreach": lambda weight: torch._foreach_mul_([weight.detach()], 2),
}


@needs_v5
def test_any_read_gets_the_true_value_and_keeps_nothing():
    load = saved("mixtral")
    lazy, real = experts_of(load()).gate_up_proj, experts_of(load(lazily=False)).gate_up_proj
    for name, read in READS.items():
        assert torch.equal(read(lazy), read(real)) and is_lazy(lazy), name


@needs_v5
def test_any_write_is_kept_by_the_same_parameter():
    load = saved("mixtral")
    for name, write in WRITES.items():
        lazy, real = experts_of(load()).gate_up_proj, experts_of(load(lazily=False)).gate_up_proj
        from_state_dict = lazy.detach()
        write(lazy), write(real)
        assert type(lazy) is nn.Parameter and torch.equal(lazy, real) and torch.equal(from_state_dict, real), name


@needs_v5
def test_a_tensor_that_was_given_its_data_reads_truly_or_refuses():
    load, other = saved("mixtral"), torch.zeros(1)
    other.data = experts_of(load()).gate_up_proj.detach()
    assert torch.equal(other + 0, experts_of(load(lazily=False)).gate_up_proj)
    for use in (lambda: other.mul_(2), lambda: other[1].sum(), lambda: other.transpose(1, 2) + 0):
        with pytest.raises(hf_freeze.FreezeError, match="weight.clone"):
            use()
    negated = torch.tensor([1 + 2j]).conj().imag
    assert negated.is_neg() and negated.clone() == -2 and torch.empty(1).copy_(negated) == -2


@needs_v5
@pytest.mark.parametrize("callbacks", [[], [FreezeTopN(2, lint=False)]], ids=["stock", "frozen"])
def test_without_streaming_it_trains_as_any_model(callbacks):
    load = saved("cast")
    run = tiny.train(load(), *callbacks, bf16=True)
    tiny.assert_same_run(run, tiny.train(load(lazily=False), *callbacks, bf16=True))
    assert not lazy_names(run.model)


@needs_v5
def test_a_loop_of_the_users_own_gets_gradients_and_a_save_and_a_move_get_the_values():
    load = saved("mixtral")
    subject, twin = load(), load(lazily=False)
    for model in (subject, twin):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    tiny.assert_same_weights(subject, twin)
    load().save_pretrained("again")
    tiny.assert_same_weights(tiny.AutoModelForCausalLM.from_pretrained("again"), load(lazily=False))
    tiny.assert_same_weights(load().to(tiny.DEVICE, torch.bfloat16), load(lazily=False).bfloat16())


@needs_v5
@pytest.mark.parametrize("way", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": False}])
def test_adapters_that_read_or_write_their_base_are_set_up_and_merged_rightly(way):
    from peft import LoraConfig, get_peft_model

    def adapted(base):
        torch.manual_seed(0)
        on_experts = {"target_parameters": ["experts.down_proj"]} if way == {"init_lora_weights": False} else {}
        return get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], **on_experts, **way))

    load = saved("cast")
    tiny.assert_same_weights(adapted(load()), adapted(load(lazily=False)))
    tiny.assert_same_weights(adapted(load()).merge_and_unload(), adapted(load(lazily=False)).merge_and_unload())


@needs_v5
def test_loading_equal_values_keeps_it_lazy_and_other_values_take_effect():
    load = saved("mixtral")
    subject, other = load(), load(lazily=False)
    experts_of(other).down_proj.data += 1
    subject.load_state_dict(other.state_dict())
    assert lazy_names(load()) - lazy_names(subject) == {"model.layers.1.mlp.experts.down_proj"}
    tiny.assert_same_weights(subject, other)


def test_a_parameter_that_is_made_from_a_state_dict_gets_its_gradient():
    load = saved("cast")
    subjects = load(), load(lazily=False)
    for subject in subjects:
        subject.load_state_dict(subject.state_dict(), assign=True)
        subject(IDS).logits.sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in subject.parameters()] for subject in subjects))


@needs_v5
@pytest.mark.parametrize("broken", ["_LazyLoad", "Conversion"])
def test_if_our_code_fails_the_model_is_loaded_as_usual_and_a_note_says_so(broken, monkeypatch, capsys):
    load = saved("mixtral")
    monkeypatch.setattr(f"hf_freeze.storage.lazy_loading.{broken}", lambda *_: 1 / 0)
    subject = load()
    assert not lazy_names(subject) and "Leaving" in capsys.readouterr().err
    tiny.assert_same_weights(subject, load(lazily=False))
