"""Runs with and without stream_weights to compare, and a slow host-to-device copy that exposes races."""

import threading
import time
import weakref

import torch
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.batches import padding, ragged
from hf_freeze import FreezeTopN
from hf_freeze.models import known_code
from hf_freeze.storage import link
from hf_freeze.storage.held_weights import HeldWeights

RUN = dict(max_steps=10, data=ragged(12), collator=padding())
# A gpu_memory below what the planner sets aside for CUDA itself, so no frozen layer stays on the GPU for backward.
# The few layers that are being streamed still have room.
KEEPING_NO_LAYER = "256MB" if tiny.GPU else None
# One that is too small for the trainable layers too.
KEEPING_NOTHING = "200KB"
# 14 samples make a step of 4 micro-batches and a short one of 3.
ACCUMULATING = dict(gradient_accumulation_steps=4, max_steps=4, data=ragged(14), optim="sgd", learning_rate=0.1)
CHECKPOINTING = tiny.checkpointing("non-reentrant")


def loader(kind="llama", folder="base", **changes):
    """Save a model of six layers, and return a function that loads it as users do: mapped from its file."""
    tiny.saved_model(folder, kind, **{"num_hidden_layers": 6, **changes})
    return lambda: AutoModelForCausalLM.from_pretrained(folder, dtype="auto")


def streamed(n=4, **options):
    """The callback for a run that streams every frozen layer."""
    return FreezeTopN(n, stream_weights=True, lint=False, **{"gpu_memory": KEEPING_NO_LAYER, **options})


def train(subject, *callbacks, **changes):
    """Train on padded samples. The Trainer that it returns also has `gradients`, those of each step."""
    gradients = []

    def note(model, **_):
        gradients.append({name: w.grad.cpu().clone() for name, w in model.named_parameters() if w.grad is not None})

    run = tiny.train(subject, *callbacks, tiny.on("pre_optimizer_step", note), **{**RUN, **changes})
    run.gradients = gradients
    return run


def run_both(build, n=0, options=None, callbacks=(), **changes):
    """A streamed run that also has `passes`, those of each step, and its resident twin."""
    settings, options = {**ACCUMULATING, **CHECKPOINTING, **changes}, options or {}
    passes, counting = passes_in_each_step()
    run = train(build(), streamed(n, **options), counting, *callbacks, **settings)
    run.passes = passes
    return run, train(build(), FreezeTopN(n, lint=False, **options), *callbacks, **settings)


def lora(kind="llama", targets=("q_proj", "v_proj"), sizes=None, **settings):
    load = loader(kind, **sizes or {})
    return lambda: tiny.with_lora(load(), targets, **settings)


def assert_identical(run, reference):
    """Assert that the two runs had the same gradients, losses and final weights, bit for bit."""
    torch.testing.assert_close(run.gradients, reference.gradients, rtol=0, atol=0)
    tiny.assert_same_run(run, reference)
    assert tiny.losses(run, "eval_loss") == tiny.losses(reference, "eval_loss")


def assert_close(run, reference):
    """Assert that the two runs had the same gradients, losses and final weights, but for the order of fp32 sums."""
    assert run.gradients and all(run.gradients)
    torch.testing.assert_close(run.gradients, reference.gradients, rtol=1e-5, atol=1e-6)
    tiny.assert_same_run(run, reference, 1e-6)


def streamer_of(subject):
    """The object that copies the model's layers to the device, or None. Only tests look behind HeldWeights."""
    held = HeldWeights.of(subject)
    return held.streamer if held.is_streaming else None


def passes(subject):
    """The bytes copied to the device so far, in units of one copy of every streamed layer."""
    streamer = streamer_of(subject)
    return streamer.bytes_copied / sum(layer.n_bytes for layer in streamer.layers.values())


def passes_in_each_step():
    """A list that is filled with each optimizer step's `passes`, and the callback that fills it."""
    counts, totals = [], [0]

    def note(model, **_):
        totals.append(passes(model))
        counts.append(round(totals[-1] - totals[-2], 2))

    return counts, tiny.on("step_end", note)


def slow_link(monkeypatch, pins=False, delay=0.004):
    """Delay every copy that a thread makes, into a buffer that holds NaN until then, so that reading too early shows.

    Return the patched-in Link class. Its `most_alive` is the most bytes of weights that were on the device at
    once, and its `threads` are the names of the threads that copied.
    """

    class SlowLink(link.CudaLink if tiny.GPU else link.Link):
        alive, most_alive, threads = weakref.WeakSet(), 0, set()

        def allocate(self, n_bytes):
            buffer = super().allocate(n_bytes).fill_(255)
            self.alive.add(buffer.untyped_storage())
            SlowLink.most_alive = max(self.most_alive, sum(storage.nbytes() for storage in self.alive))
            return buffer

        def copy(self, copies, after=()):
            if threading.current_thread().name.startswith("hf_freeze-"):
                self.threads.add(threading.current_thread().name.rpartition("_")[0])
                time.sleep(delay)
            return super().copy(copies, after)

    SlowLink.pins = pins
    monkeypatch.setattr(link, "link_to", SlowLink)
    return SlowLink


def trust(monkeypatch, *modules):
    """Put these modules of the tests on the list of known code, so that their hooks can look into a sweep."""
    monkeypatch.setattr(known_code, "_KNOWN", known_code._KNOWN | {name.partition(".")[0] for name in modules})


def our_threads():
    """The names of hf_freeze's threads that are alive."""
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("hf_freeze-")]
