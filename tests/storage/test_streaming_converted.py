"""Weights that loading would convert, and 4-bit ones, stream as they are stored and give a resident run's results."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers import card, tiny
from helpers.checkpoints_to_convert import MODELS, counting_reads, saved
from helpers.streaming import assert_close, assert_identical, passes_in_each_step, streamed, streamer_of, train
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint
from hf_freeze.models.lazy_weight import is_lazy
from hf_freeze.storage import host_memory

pytestmark = pytest.mark.skipif(not tiny.V5, reason="transformers 4 converts nothing that can wait")
CHECKPOINTING = tiny.checkpointing("non-reentrant")
SHORT = dict(max_steps=3, **CHECKPOINTING)


def with_lora(base, **settings):
    return tiny.with_lora(base, ["o_proj"], **settings)


def saved_tensors(folder):
    tensors = {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}
    assert tensors
    return tensors


def lazy_layers(subject):
    return {int(name.split("layers.")[1].split(".")[0]) for name, w in subject.named_parameters() if is_lazy(w)}


def bytes_in_file(pattern):
    return sum(tensor.nbytes for key, tensor in saved_tensors("base").items() if pattern in key)


@pytest.mark.parametrize("form", MODELS)
def test_lora_on_every_layer_has_the_resident_gradients_and_copies_the_stored_bytes(form):
    load, settings = saved(form), dict(gradient_accumulation_steps=2, optim="sgd", **SHORT)
    counts, counting = passes_in_each_step()
    run = train(with_lora(load()), streamed(0), counting, **settings)
    assert_close(run, train(with_lora(load(lazily=False)), FreezeTopN(0, lint=False), **settings))
    assert counts[-1] <= 2 and (form == "nf4" or lazy_layers(run.model) >= {1, 2, 3})
    # Vectors are converted at once, and 4-bit scales have a header of text.
    assert streamer_of(run.model).cost.all_layers_bytes == pytest.approx(bytes_in_file("layers."), rel=0.05)


@pytest.mark.parametrize("form", MODELS)
def test_a_last_layer_trains_and_the_saved_model_is_the_resident_runs(form):
    load = saved(form)
    run, twin = train(load(), streamed(3), **SHORT), train(load(lazily=False), FreezeTopN(3, lint=False), **SHORT)
    run.save_model("streamed"), twin.save_model("resident")
    assert form == "nf4" or {1, 2} <= lazy_layers(run.model) <= {0, 1, 2}
    assert verify_checkpoint("streamed").verdict == verify_checkpoint("resident").verdict
    torch.testing.assert_close(saved_tensors("streamed"), saved_tensors("resident"), rtol=0, atol=0)
    assert_identical(run, twin)


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("form", ["mixtral", "gpt_oss"])
def test_lora_on_the_experts_themselves(form, accumulated):
    load, on_experts = saved(form), dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    settings = dict(gradient_accumulation_steps=accumulated, optim="sgd", **SHORT)
    counts, counting = passes_in_each_step()
    run = train(with_lora(load(), **on_experts), streamed(0), counting, **settings)
    assert lazy_layers(run.model) == {0, 1, 2, 3} and counts[-1] <= 2
    assert any("experts" in name for name in run.gradients[0])
    assert_close(run, train(with_lora(load(lazily=False), **on_experts), FreezeTopN(0, lint=False), **settings))


@pytest.mark.parametrize("slim", [False, True])
def test_checkpoints_a_resume_the_best_model_and_generation_leave_the_frozen_weights_in_their_files(slim):
    def run_with(load, freezing, **more):
        settings = dict(
            save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2, eval_data=tiny.samples(2)
        )
        run = train(load, freezing, max_steps=4, load_best_model_at_end=True, **settings, **more)
        prompt = torch.tensor([[5, 6]], device=tiny.DEVICE)
        return run, run.model.generate(input_ids=prompt, max_new_tokens=3, do_sample=False)

    load = saved("cast")
    twin, expected = run_with(load(lazily=False), FreezeTopN(3, lint=False), folder="resident")
    first, _ = run_with(load(), streamed(3, slim_checkpoints=slim))
    resumed, generated = run_with(load(), streamed(3, slim_checkpoints=slim), resume="out/checkpoint-2")
    assert lazy_layers(first.model) == lazy_layers(resumed.model) == {0, 1, 2} and torch.equal(generated, expected)
    assert verify_checkpoint("out/checkpoint-4").verdict == "ok"
    torch.testing.assert_close(
        saved_tensors("out/checkpoint-4"), saved_tensors("resident/checkpoint-4"), rtol=0, atol=0
    )
    tiny.assert_same_weights(resumed.model, twin.model)


@pytest.mark.parametrize("options", [{}, {"save_original_format": False}])
def test_a_save_into_the_folder_that_it_is_read_from(options):
    load = saved("mixtral")
    run = train(load(), streamed(3), **SHORT)
    run.model.save_pretrained("base", **options)
    assert lazy_layers(run.model) == {0, 1, 2}
    tiny.assert_same_weights(load(lazily=False), run.model)


def test_with_lora_no_layer_is_read_before_the_first_step():
    load, before_first_step = saved("mixtral"), []
    with counting_reads() as reads:
        train(
            with_lora(load()),
            streamed(1),
            tiny.on("step_begin", lambda **_: before_first_step.append(sum(reads)), 0),
            **SHORT,
        )
    assert before_first_step == [bytes_in_file("embed_tokens")] and sum(reads) > bytes_in_file("layers.")


def test_a_thawed_or_kept_layer_is_loaded_for_real_and_the_cache_serves_lazy_ones(capsys):
    def thaw(model, optimizer, **_):
        optimizer.param_groups[0]["params"].extend(model.model.layers[2].requires_grad_().parameters())

    load = saved("mixtral")
    run = train(load(), streamed(3, cache_dir="cache"), tiny.on("step_end", thaw, 9))
    assert lazy_layers(run.model) == {0, 1} and "skipped in 0" not in capsys.readouterr().err
    tiny.assert_same_run(run, train(load(lazily=False), FreezeTopN(3), tiny.on("step_end", thaw, 9)), 1e-4)
    kept = train(with_lora(load()), streamed(2, gpu_memory="8GB"), **SHORT)
    assert lazy_layers(kept.model) == {0, 1}
    assert_identical(kept, train(with_lora(load(lazily=False)), FreezeTopN(2, lint=False), **SHORT))


def test_a_changed_file_stops_the_run(monkeypatch):
    def overwrite(**_):
        with open("base/model.safetensors", "r+b") as file:
            file.seek(20_000)
            file.write(bytes(100_000))

    monkeypatch.setattr(host_memory, "PINNABLE_SHARE", 0)
    with pytest.raises(FreezeError, match="has changed since the model was loaded"):
        train(with_lora(saved("mixtral")()), streamed(0), tiny.on("step_end", overwrite, 1), **SHORT)


WIDE = dict(num_hidden_layers=8, hidden_size=128, intermediate_size=256)


@pytest.mark.card
@pytest.mark.parametrize(
    ("form", "sizes", "layers_at_most"),
    [
        ("mixtral", WIDE, 2.3),
        ("fp8", {**WIDE, "num_experts": 16, "moe_intermediate_size": 64}, 1.7),
        ("gpt_oss", {**WIDE, "num_local_experts": 16, "intermediate_size": 64}, 1.7),
    ],
)
def test_a_layer_takes_its_final_form_on_the_card_with_no_second_copy(form, sizes, layers_at_most):
    subject = with_lora(saved(form, **sizes)())
    layer = sum(weight.nbytes for weight in subject.base_model.model.model.layers[0].parameters())
    with card.measured() as usage:
        train(subject, streamed(0), per_device_train_batch_size=1, **SHORT)
    assert usage.peak < layers_at_most * layer
    assert usage.bytes_in == pytest.approx(3 * 2 * bytes_in_file("layers."), rel=0.05)


@pytest.mark.card
@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant"])
def test_4bit_layers_do_not_pile_up_on_the_card(mode):
    def peak(depth):
        load = saved("nf4", f"base{depth}", **{**WIDE, "num_hidden_layers": depth, "intermediate_size": 1024})
        settings = dict(max_steps=2, per_device_train_batch_size=1, **tiny.checkpointing(mode))
        with card.measured() as usage:
            run = train(with_lora(load()), streamed(0), **settings)
        assert_identical(run, train(with_lora(load(lazily=False)), FreezeTopN(0, lint=False), **settings))
        return usage.peak

    packed_layer = 3 * 128 * 1024 // 2
    assert peak(12) - peak(6) < packed_layer


@pytest.mark.parametrize("form", ["mixtral", "cast"])
def test_a_converted_layer_streams_in_inference_mode(form):
    load, ids = saved(form), torch.tensor([[5, 6, 7]], device=tiny.DEVICE)
    runs = tiny.trainer(load(), streamed(3)), tiny.trainer(load(lazily=False), FreezeTopN(3))
    with torch.inference_mode():
        assert torch.equal(*(run.model(ids).logits for run in runs))


def test_a_layer_that_is_larger_than_the_gpu_is_refused():
    with pytest.raises(FreezeError, match="Layer 0 alone takes .*, and the GPU has"):
        train(saved("mixtral")(), streamed(3, gpu_memory="50KB"))
