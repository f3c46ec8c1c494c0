"""All else goes on working on a streamed model, and its frozen weights never leave the host but for a visit."""

import copy
import random
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from helpers import tiny
from helpers.batches import padding, ragged
from helpers.streaming import RUN, assert_identical, loader, passes, slow_link, streamed, streamer_of, train
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.storage import host_memory
from hf_freeze.storage.pinning import _starts_that_fit
from hf_freeze.storage.weight_sources import Run, SourceFile

SAVING = dict(save_strategy="steps", save_steps=5)


class Moves(TorchFunctionMode):
    """On a CPU to() changes nothing, but it can be seen."""

    def __init__(self):
        super().__init__()
        self.moved = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and any(isinstance(arg, torch.device) for arg in args[1:]):
            with suppress(RuntimeError):  # a mask under vmap has no address
                self.moved.add(args[0].data_ptr())
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("n", [4, "auto"])
def test_no_frozen_layer_is_moved_by_trainer_accelerate_or_the_user(n):
    subject = loader()()
    addresses = {name: weight.data_ptr() for name, weight in subject.named_parameters()}
    with Moves() as moves:
        run = tiny.trainer(subject, streamed(n, gpu_memory="8GB"), **RUN, **SAVING)
        run.evaluate(ragged(4))
        if n != "auto":
            run.train()
            run.save_model()
        subject.to(run.args.device)
    moved = {name for name, address in addresses.items() if address in moves.moved}
    assert not any(part in name for name in moved for part in ("embed_tokens", *(f"layers.{i}." for i in range(4))))
    assert "lm_head.weight" in moved and subject.device.type == tiny.DEVICE


def test_evaluate_predict_and_generate_during_and_after_training(capsys):
    load, prompt = loader(), ragged()[0]["input_ids"][None].to(tiny.DEVICE)

    def results(callback):
        made = []

        def generate(model, **_):
            with torch.inference_mode():
                made.append(model.generate(prompt, max_new_tokens=4, min_new_tokens=4, use_cache=True).tolist())

        run = train(load(), callback, tiny.on("step_end", generate, 4), per_device_eval_batch_size=2)
        generate(run.model)
        return run, [made, run.evaluate(ragged(12))["eval_loss"], run.predict(ragged(12)).predictions.tolist()]

    run, ours = results(streamed())
    assert ours == results(FreezeTopN(4))[1]
    assert capsys.readouterr().err.count("since generation") == 1


def test_evaluation_after_training_runs_ahead(monkeypatch):
    monkeypatch.setattr("hf_freeze.schedule.sweep_sizes.window_tokens", lambda _: 10**6)
    run = train(loader()(), streamed(), per_device_eval_batch_size=1)
    before = passes(run.model)
    run.evaluate(ragged(12))
    assert passes(run.model) == before + 2


def test_prediction_without_labels_runs_ahead():
    load, data = loader(), [{"input_ids": sample["input_ids"]} for sample in tiny.samples(8)]
    ours, theirs = (tiny.trainer(load(), c, per_device_eval_batch_size=1) for c in (streamed(), FreezeTopN(4)))
    torch.testing.assert_close(ours.predict(data).predictions, theirs.predict(data).predictions, rtol=0, atol=0)
    assert passes(ours.model) <= 3


def test_nothing_moves_before_train_has_decided():
    undecided = tiny.trainer(loader()(), streamed("auto")).model
    undecided(tiny.samples()[0]["input_ids"][None].to(tiny.DEVICE))
    unchecked = tiny.trainer(tiny.with_lora(loader(folder="second")()), streamed(0)).model
    for subject in (undecided, unchecked):
        assert [len(layer.weights) for layer in streamer_of(subject).layers.values()] == [9] * 6


def test_a_link_that_can_pin_nothing_still_streams(monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("out of memory")

    load = loader()
    monkeypatch.setattr(slow_link(monkeypatch, pins=True, delay=0), "_pin", refuse)
    assert_identical(train(load(), streamed()), train(load(), FreezeTopN(4)))
    assert "as pinning failed" in capsys.readouterr().err


def test_merging_casting_and_copying_afterwards():
    load, ids = loader(), ragged()[0]["input_ids"][None].to(tiny.DEVICE)
    runs = [
        train(tiny.with_lora(load()), ours, **tiny.checkpointing("default")) for ours in (streamed(), FreezeTopN(4))
    ]
    ours, theirs = (run.model.merge_and_unload().eval() for run in runs)
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits)
    twin = copy.deepcopy(ours).to(tiny.DEVICE)
    assert streamer_of(twin) is None and torch.equal(twin(ids).logits, ours(ids).logits)
    torch.testing.assert_close(ours.bfloat16()(ids).logits, theirs.bfloat16()(ids).logits, atol=0.05, rtol=0)


def test_a_second_trainer_goes_on_streaming_or_ends_it():
    load = loader()
    ours, theirs = (train(load(), callback).model for callback in (streamed(3), FreezeTopN(3)))
    assert_identical(train(ours, streamed(4)), train(theirs, FreezeTopN(4)))
    assert_identical(train(ours, FreezeTopN(4)), train(theirs, FreezeTopN(4)))
    assert streamer_of(ours) is None and not any(
        {"forward", "_apply"} & vars(layer).keys() for layer in ours.model.layers
    )


def test_model_init():
    load = loader()
    run = tiny.Trainer(
        model_init=load,
        args=tiny.arguments(max_steps=10),
        train_dataset=ragged(12),
        data_collator=padding(),
        callbacks=[streamed()],
    )
    run.train()
    assert passes(run.model) and tiny.losses(run) == pytest.approx(tiny.losses(train(load(), FreezeTopN(4))), abs=1e-4)


def test_a_device_map_and_compilation_are_refused_with_the_alternative():
    places = {
        "model.embed_tokens": "cpu",
        "model.layers": "disk",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "cpu",
    }
    mapped = AutoModelForCausalLM.from_pretrained(tiny.saved_model(), device_map=places, offload_folder="offload")
    with pytest.raises(FreezeError, match="no device_map"):
        tiny.trainer(mapped, streamed(2))
    with pytest.raises(FreezeError, match="torch.compile"):
        tiny.trainer(tiny.model(), streamed(2), torch_compile=True)


def test_what_fits_is_pinned_and_only_the_rest_is_read_from_disk_evenly_through_the_depth(monkeypatch, capsys):
    def counting(file, buffer, offset):
        read.append(len(buffer))
        read_into(file, buffer, offset)

    def bytes_read_in_a_step(share):
        monkeypatch.setattr(host_memory, "room", lambda: (share * 12 * layer + 1) / host_memory.PINNABLE_SHARE)
        counting_last_step = tiny.on("step_end", lambda **_: read.clear(), 1)
        run = train(tiny.with_lora(load()), streamed(0), counting_last_step, **settings)
        assert_identical(run, reference)
        return sum(read), streamer_of(run.model)

    load, read, read_into = loader(num_hidden_layers=12), [], SourceFile.read_into
    layer = sum(weight.nbytes for weight in load().model.layers[0].parameters())
    settings = dict(max_steps=2, **tiny.checkpointing("default"))
    reference = train(tiny.with_lora(load()), FreezeTopN(0, lint=False), **settings)
    slow_link(monkeypatch, pins=True, delay=0)
    monkeypatch.setattr(SourceFile, "read_into", counting)

    assert bytes_read_in_a_step(0)[0] == 2 * 12 * layer and bytes_read_in_a_step(1)[0] == 0
    with_half, streamer = bytes_read_in_a_step(0.5)
    assert 12 * layer <= with_half <= 1.1 * 12 * layer and "pinned and the rest read from" in capsys.readouterr().err
    for part in streamer.layers.values():
        pinned_bytes = sum(len(streamer.pinning.pinned_start_of(Run([weight]))) for weight in part.weights)
        assert 0.3 * layer < pinned_bytes < 0.7 * layer


def test_any_weights_are_spread_over_within_the_room():
    draw = random.Random(0)
    for _ in range(200):
        runs = [
            Run([torch.empty(draw.choice([1, 8, 25]))] * draw.choice([1, 1, 9])) for _ in range(draw.randint(1, 30))
        ]
        total = sum(run.n_bytes for run in runs)
        room = draw.uniform(0, 1.2) * total
        chosen = {id(start.tensors[0]): start.n_bytes for start in _starts_that_fit(runs, room)}
        assert min(room, total) - 100 <= sum(chosen.values()) <= room
        for end in range(len(runs)):
            due = min(1, room / total) * sum(run.n_bytes for run in runs[:end])
            assert abs(sum(chosen.get(id(run.tensors[0]), 0) for run in runs[:end]) - due) <= 100


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/job/memory.max": "max",
                "pod/memory.max": "9000",
                "pod/memory.stat": "anon 1500\nshmem 500\nfile 7000",
            },
        ),
        ("0::/", {"memory.max": "max", "memory.high": "9000", "memory.stat": "anon 2000"}),
        ("0::/", {"memory.max": "9000", "memory.high": "12000", "memory.stat": "anon 2000"}),
        ("4:memory:/elsewhere", {"memory/memory.limit_in_bytes": "9000", "memory/memory.stat": "total_rss 2000"}),
    ],
)
def test_a_containers_limit_is_heeded(membership, files, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(host_memory, "MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(host_memory, "GROUPS", Path())
    assert (host_memory.total(), host_memory.room()) == (9000, 7000)


@pytest.mark.parametrize(
    "variable", ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE"]
)
def test_the_hosts_memory_is_shared_among_the_ranks_of_one_machine_under_any_launcher(variable, monkeypatch):
    monkeypatch.setattr(host_memory, "MEMBERSHIP", Path("none"))
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=4000))
    monkeypatch.setattr(host_memory.ranks, "world_size", lambda: 16)
    monkeypatch.setenv(variable, "4")
    assert host_memory.room() == 1000
