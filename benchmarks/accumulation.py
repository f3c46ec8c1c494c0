"""Streamed LoRA on every layer under gradient accumulation, and what else shares the host's memory.

python benchmarks/accumulation.py [--only bytes disk dpo time 70b]

Each run is a real Trainer in a process of its own. Bytes are counted on a GPU, or else on the tests' simulated card.
`time` runs on a CPU over a slowed link. `70b` needs a GPU, and is left out without one.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time

from on_a_card import GPU, HAS_CARD, in_a_process, main_or_job

# isort: split
import peft
import torch
import transformers

from hf_freeze import FreezeTopN
from hf_freeze.storage import host_memory, link, transfers
from hf_freeze.storage.held_weights import HeldWeights
from hf_freeze.storage.weight_sources import SourceFile
from hf_freeze.trainer.schedule_steps import ScheduleSteps
from streaming import now, write_model, zero_arguments

RESIDENT, SWEPT, BY_BATCH = "in memory", "streamed", "streamed, a micro-batch at a time"
HOOKS, ZERO = "accelerate's offload", "ZeRO-3's offload"
KEEPING_NO_LAYER = "256MB"  # less than the planner sets aside for CUDA itself


class SlowWire:
    """A link of a set speed that carries one copy at a time, in the order in which they are asked for."""

    def __init__(self, bytes_per_second):
        self.bytes_per_second, self.free_at, self.lock = bytes_per_second, 0.0, threading.Lock()

    def book(self, n_bytes):
        """Return the time at which a copy that is asked for now will have arrived."""
        with self.lock:
            self.free_at = max(self.free_at, time.perf_counter()) + n_bytes / self.bytes_per_second
            return self.free_at

    def carry_ours(self, layer_bytes):
        """Send hf_freeze's weights and activations over this link, from pinned memory as on a GPU."""

        def copy(owner, target, source):
            arrival = self.book(source.nbytes)
            plain_copy(owner, target, source)
            sleep_until(arrival)

        plain_copy, link.Link.copy, link.Link.pins = link.Link.copy, copy, True
        transfers.STAGING_BYTES = layer_bytes // 100  # the share of a 70B's layer that one piece is

    def carry_accelerates(self, model):
        """Offload LoRA's base with accelerate's hooks, which copy each weight when it is needed."""
        import accelerate

        def load(module, name, device, value=None, **kwargs):
            if value is not None:
                sleep_until(self.book(value.nbytes))
            return plain_load(module, name, device, value=value, **kwargs)

        plain_load, accelerate.hooks.set_module_tensor_to_device = accelerate.hooks.set_module_tensor_to_device, load
        for base in [module.base_layer for module in model.modules() if hasattr(module, "base_layer")]:
            accelerate.cpu_offload(base, torch.device("cpu"))
            base._apply = lambda *_, base=base: base  # or Trainer would try to move what is on the meta device

    def carry_zeros(self):
        """Start a weight's copy when ZeRO-3 gathers it, perhaps ahead, and wait for it when its module needs it."""
        from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

        def gather(coordinator, weights, *args, **kwargs):
            for weight in weights:
                if weight.ds_status.name == "NOT_AVAILABLE":
                    arrivals[weight.ds_id] = self.book(weight.ds_numel * weight.element_size())
            return plain_gather(coordinator, weights, *args, **kwargs)

        def fetch(coordinator, module, *args, **kwargs):
            plain_fetch(coordinator, module, *args, **kwargs)
            for weight in module.parameters(recurse=False):
                sleep_until(arrivals.pop(weight.ds_id, 0))

        arrivals, gather_name = {}, "_PartitionedParameterCoordinator__all_gather_params_"
        plain_gather, plain_fetch = getattr(Coordinator, gather_name), Coordinator.fetch_sub_module
        setattr(Coordinator, gather_name, gather)
        Coordinator.fetch_sub_module = fetch


def sleep_until(moment):
    time.sleep(max(0, moment - time.perf_counter()))


class Meter(transformers.TrainerCallback):
    """At each step's end: the time, and the bytes of weights copied to the device and read from files so far."""

    def __init__(self):
        self.marks, self.bytes_read = [], 0
        read_into = SourceFile.read_into

        def counted(file, buffer, offset):
            self.bytes_read += len(buffer)
            read_into(file, buffer, offset)

        SourceFile.read_into = counted

    def on_step_end(self, *_, model, **__):
        self.marks.append((now(), HeldWeights.of(model).bytes_copied, self.bytes_read))


def load_with_lora(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def bytes_of_layer(model):
    frozen = (weight for weight in model.base_model.model.model.layers[0].parameters() if not weight.requires_grad)
    return sum(getattr(weight, "ds_numel", weight.numel()) * weight.element_size() for weight in frozen)


def train(
    folder, variant, accumulated, seq_len, steps, link_speed=None, pinned_share=None, gpu_memory=KEEPING_NO_LAYER
):
    """Train LoRA on every layer, and return the means of the steps after the first."""
    settings = dict(gradient_accumulation_steps=accumulated, per_device_train_batch_size=1, num_train_epochs=1)
    settings |= dict(use_cpu=not HAS_CARD, bf16=GPU, gradient_checkpointing=True, save_strategy="no", report_to=[])
    arguments = transformers.TrainingArguments(
        f"{folder}/out", **settings, **zero_arguments() if variant == ZERO else {}
    )
    if variant == ZERO:
        sys.modules["deepspeed"].init_distributed("gloo")
    model = load_with_lora(folder)
    layer_bytes, streams = bytes_of_layer(model), variant in (SWEPT, BY_BATCH)
    all_layers = layer_bytes * model.config.num_hidden_layers

    if link_speed and streams:
        SlowWire(link_speed).carry_ours(layer_bytes)
    if variant == HOOKS:
        SlowWire(link_speed).carry_accelerates(model)
    if variant == ZERO:
        SlowWire(link_speed).carry_zeros()
    if variant == BY_BATCH:
        ScheduleSteps._wants_sweeps = lambda _: False
    if pinned_share is not None:
        host_memory.room = lambda: pinned_share * all_layers / host_memory.PINNABLE_SHARE

    meter = Meter()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (steps * accumulated, seq_len))]
    freezing = FreezeTopN(
        0, stream_weights=streams, gpu_memory=gpu_memory if HAS_CARD else None, lint=False, verify=False
    )
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[freezing, meter]).train()
    seconds, copied, read = (
        (end - start) / (steps - 1) for start, end in zip(meter.marks[0], meter.marks[-1], strict=True)
    )
    peak = torch.cuda.max_memory_allocated() if HAS_CARD else 0
    return dict(seconds=seconds, copies=copied / all_layers, first=meter.marks[0][1] / all_layers, read=read, peak=peak)


def link_speed_for(folder, seq_len):
    """The bytes a second at which a layer's copy takes five times as long as its forward pass for one micro-batch."""
    model, ids, seconds = load_with_lora(folder), torch.randint(2000, (1, seq_len)), []
    with torch.no_grad():
        for _ in range(9):
            started = now()
            model.base_model.model.model(ids)
            seconds.append((now() - started) / model.config.num_hidden_layers)
    return bytes_of_layer(model) / (5 * statistics.median(seconds))


def weights_held_by_dpo(folder, streams):
    """The bytes of the policy's and the reference model's weights, wherever they are, against one model's."""
    import datasets
    import trl

    from helpers.tiny import byte_tokenizer

    pairs = datasets.Dataset.from_list([{"prompt": "say", "chosen": " yes", "rejected": " no"}] * 2)
    settings = dict(
        max_steps=1, bf16=GPU, save_strategy="no", report_to=[], model_init_kwargs={"device_map": None, "dtype": "auto"}
    )
    arguments, freezing = (
        trl.DPOConfig(f"{folder}/out", **settings),
        FreezeTopN(0.75, stream_weights=streams, lint=False),
    )
    trainer = trl.DPOTrainer(
        folder, args=arguments, train_dataset=pairs, processing_class=byte_tokenizer(), callbacks=[freezing]
    )
    trainer.train()
    held = {
        weight.data_ptr(): weight.nbytes for weight in (*trainer.model.parameters(), *trainer.ref_model.parameters())
    }
    return sum(held.values()) / sum(weight.nbytes for weight in trainer.model.parameters())


def copies_and_peak(folder, _options):
    write_model(folder, "small")
    print("| Micro-batches | Copies of the streamed weights in a step | In the first step | Card's peak (MiB) |")
    print("|---|---|---|---|")
    for accumulated in (1, 8, 32):
        result = in_a_process(train, folder=folder, variant=SWEPT, accumulated=accumulated, seq_len=128, steps=2)
        print(f"| {accumulated} | {result['copies']:.2f} | {result['first']:.2f} | {result['peak'] / 2**20:.2f} |")


def disk(folder, _options):
    write_model(folder, "small")
    job = dict(folder=folder, variant=SWEPT, accumulated=1, seq_len=16, steps=2)
    none, half = (in_a_process(train, pinned_share=share, **job)["read"] for share in (0, 0.5))
    print(f"A step reads {none / 2**20:.0f} MiB with no room to pin, and {half / none:.1%} of that with half.")


def dpo(folder, _options):
    write_model(folder, "small")
    resident, streamed = (in_a_process(weights_held_by_dpo, folder=folder, streams=way) for way in (False, True))
    print(f"DPO with three quarters frozen holds {resident:.2f} models' weights, or {streamed:.2f} when streamed.")


def step_time(folder, options):
    in_a_process(write_model, on_card=False, folder=folder, shape="small", depth=6)
    speed = in_a_process(link_speed_for, on_card=False, folder=folder, seq_len=128)
    job = dict(on_card=False, folder=folder, accumulated=16, seq_len=128, link_speed=speed)
    seconds = {RESIDENT: [], SWEPT: []}
    for _ in range(options.rounds):
        for variant, of_variant in seconds.items():
            of_variant.append(in_a_process(train, variant=variant, steps=4, **job)["seconds"])
    for variant in (BY_BATCH, HOOKS, ZERO):
        seconds[variant] = [in_a_process(train, variant=variant, steps=2, **job)["seconds"]]

    print(f"| On a CPU, over a link of {speed / 1e6:.0f} MB/s | Step (s) | Against memory |\n|---|---|---|")
    medians = {variant: statistics.median(of_variant) for variant, of_variant in seconds.items()}
    for variant, median in medians.items():
        print(f"| {variant} | {median:.2f} | {median / medians[RESIDENT]:.2f} |")
    ratios = (ours / theirs for ours, theirs in zip(seconds[SWEPT], seconds[RESIDENT], strict=True))
    print("Streamed against memory, by round:", *(f"{ratio:.2f}" for ratio in ratios))


def seventy_b(folder, options):
    """A resident layer's time is the difference between two shallow models, and the rest of theirs is the head's."""

    def run(variant, depth):
        with tempfile.TemporaryDirectory(dir=folder) as model:
            write_model(model, options.shape, depth)
            job = dict(accumulated=16, seq_len=options.seq_len, steps=3, gpu_memory=options.gpu_memory)
            return in_a_process(train, folder=model, variant=variant, **job)

    two, four, streamed = run(RESIDENT, 2)["seconds"], run(RESIDENT, 4)["seconds"], run(SWEPT, options.layers)
    resident_layer = (four - two) / 2
    streamed_layer = (streamed["seconds"] - (two - 2 * resident_layer)) / options.layers
    print(
        f"{options.shape}, {options.layers} layers: a streamed layer takes {streamed_layer / resident_layer:.2f} "
        f"times a resident one's time, in {streamed['peak'] / 2**30:.1f} GiB."
    )


def main():
    parts = {"bytes": copies_and_peak, "disk": disk, "dpo": dpo, "time": step_time, "70b": seventy_b}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts) if GPU else list(parts)[:-1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="for the models: 70b takes 1.7 GB a layer, there and in memory")
    parser.add_argument("--layers", type=int, default=80, help="of 70b")
    parser.add_argument("--shape", default="70B", help="of 70b")
    parser.add_argument("--seq_len", type=int, default=2048, help="of 70b")
    parser.add_argument("--gpu_memory", default="24GB", help="of 70b")
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            parts[name](folder, options)


if __name__ == "__main__":
    main_or_job(main)
