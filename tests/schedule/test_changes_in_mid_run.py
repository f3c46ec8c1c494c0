"""Whatever a user's code changes between two steps takes effect at once, though later batches were computed ahead."""

import copy

import numpy as np
import pytest
import torch
from transformers import Trainer

from helpers import tiny
from helpers.streaming import CHECKPOINTING, assert_close, assert_identical, loader, lora, run_both, streamed, train
from hf_freeze import FreezeTopN

NAME = "model.layers.1.mlp.down_proj.weight"


def replace_embedding(model):
    model.set_input_embeddings(tiny.model(seed=1).get_input_embeddings().to(tiny.DEVICE).requires_grad_(False))


def replace_layer(model):
    model.model.layers[1] = copy.deepcopy(model.model.layers[5]).requires_grad_(False)


def swap_layers(model):
    layers = model.model.layers
    layers[0], layers[2] = layers[2], layers[0]


def edit_through_state_dict(model):
    model.state_dict()[NAME].data[3, 2] += 5


def edit_through_numpy(model):
    weight = model.get_parameter(NAME)
    (weight.numpy() if weight.is_cpu else weight.data)[3, 2] += 5


@pytest.mark.parametrize(
    "change", [replace_embedding, replace_layer, swap_layers, edit_through_state_dict, edit_through_numpy]
)
def test_a_change_of_the_prefix_by_a_callback(change):
    load, changing = loader(), tiny.on("step_end", lambda model, **_: change(model), step=2)
    assert_identical(*(train(load(), way, changing, max_steps=4) for way in (streamed(), FreezeTopN(4, lint=False))))


def test_an_edit_outside_a_callback():
    class Editing(Trainer):
        def log(self, *args, **kwargs):
            self.model.get_parameter(NAME).data[3, 2] += 1
            super().log(*args, **kwargs)

    load = loader()
    assert_identical(*(train(load(), way, kind=Editing, max_steps=4) for way in (streamed(), FreezeTopN(4))))


@pytest.mark.parametrize("number", [np.float64, torch.tensor])
def test_a_scale_that_is_no_python_number(number):
    def rescale(model, state, **_):
        model.base_model.model.model.layers[1].self_attn.v_proj.scaling["default"] = number(9.0 * state.global_step)

    build, rescaling = lora(), tiny.on("step_end", rescale)
    ways = streamed(), FreezeTopN(4, lint=False)
    assert_identical(*(train(build(), way, rescaling, max_steps=4, **CHECKPOINTING) for way in ways))


def test_dropout_goes_on_drawing_when_accumulation_ends():
    stop_accumulating = tiny.on("epoch_end", lambda args, **_: setattr(args, "gradient_accumulation_steps", 1))
    settings = dict(data=tiny.samples(1) * 8, learning_rate=0.0, gradient_accumulation_steps=2, max_steps=6)
    run = tiny.train(lora(lora_dropout=0.5)(), streamed(0), stop_accumulating, **settings, **CHECKPOINTING)
    assert len(set(tiny.losses(run))) == 6


def test_embeddings_train_on_batches_that_a_loader_leaves_on_the_host():
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)

    assert_close(*run_both(lora(modules_to_save=["embed_tokens"]), kind=OwnLoader, max_steps=2))


@pytest.mark.skipif(not tiny.V5, reason="the cache has another form")
def test_a_loss_function_finds_every_layer_in_the_key_value_cache():
    def loss(outputs, labels, num_items_in_batch=None):
        keys = [layer.keys for layer in outputs.past_key_values.layers if layer.keys is not None]
        return outputs.logits.mean() + sum(key.pow(2).mean() for key in keys)

    def with_loss(*args, **kwargs):
        return Trainer(*args, compute_loss_func=loss, **kwargs)

    load, settings = loader(), dict(kind=with_loss, use_cache=True, max_steps=2)
    assert_identical(*(train(load(), way, **settings) for way in (streamed(), FreezeTopN(4, lint=False))))
