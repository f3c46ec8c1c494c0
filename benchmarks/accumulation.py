"""Streamed LoRA on every layer under gradient accumulation, and what else shares the host's memory.

python benchmarks/accumulation.py [--only bytes disk dpo 70b]

Each run is a real Trainer in a process of its own. Bytes are counted on a GPU, or else on the tests' simulated card.
`70b` needs a GPU, and is left out without one.
"""

import argparse
import tempfile

from on_a_card import GPU, HAS_CARD, in_a_process, main_or_job

# isort: split
import peft
import torch
import transformers

from hf_freeze import FreezeTopN
from hf_freeze.storage import host_memory
from hf_freeze.storage.held_weights import HeldWeights
from hf_freeze.storage.weight_sources import SourceFile
from streaming import now, write_model

RESIDENT, SWEPT = "in memory", "streamed"
KEEPING_NO_LAYER = "256MB"  # less than the planner sets aside for CUDA itself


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
        self.marks.append((now(), HeldWeights.of(model).streamer.bytes_copied, self.bytes_read))


def load_with_lora(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def bytes_of_layer(model):
    frozen = (weight for weight in model.base_model.model.model.layers[0].parameters() if not weight.requires_grad)
    return sum(weight.nbytes for weight in frozen)


def train(folder, variant, accumulated, seq_len, steps, pinned_share=None, gpu_memory=KEEPING_NO_LAYER):
    """Train LoRA on every layer, and return the means of the steps after the first."""
    settings = dict(gradient_accumulation_steps=accumulated, per_device_train_batch_size=1, num_train_epochs=1)
    settings |= dict(use_cpu=not HAS_CARD, bf16=GPU, gradient_checkpointing=True, save_strategy="no", report_to=[])
    arguments = transformers.TrainingArguments(f"{folder}/out", **settings)
    model = load_with_lora(folder)
    layer_bytes, streams = bytes_of_layer(model), variant == SWEPT
    all_layers = layer_bytes * model.config.num_hidden_layers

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
    parts = {"bytes": copies_and_peak, "disk": disk, "dpo": dpo, "70b": seventy_b}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts) if GPU else list(parts)[:-1])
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
