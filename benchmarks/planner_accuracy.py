"""The planner against the measured peak of real Trainer runs, beside DeepSpeed's and accelerate's estimates.

    python benchmarks/planner_accuracy.py

With a GPU the measurement is max_memory_allocated; without, the CPU allocator's live bytes.
"""

import contextlib
import gc
import io
import statistics
import tempfile
from dataclasses import dataclass

import torch
import transformers
from accelerate.state import AcceleratorState

from hf_freeze import FreezeTopN, plan_memory
from live_bytes import allocations

BASE = dict(hidden_size=192, intermediate_size=512, num_hidden_layers=8, num_attention_heads=6, vocab_size=2000)
MODELS = {
    "dense": ("llama", dict(num_key_value_heads=2)),
    "tied": ("qwen2", dict(num_key_value_heads=2, tie_word_embeddings=True)),
    "wide vocabulary": ("llama", dict(vocab_size=24000)),
    "MoE": ("mixtral", dict(num_key_value_heads=2, num_local_experts=4, intermediate_size=256)),
    "Gemma 2": ("gemma2", dict(num_key_value_heads=2, head_dim=32)),
    "GPT-2": ("gpt2", dict(bos_token_id=0, eos_token_id=0)),
}


@dataclass(frozen=True)
class SetUp:
    model: str
    n: int
    checkpointing: bool = False
    precision: str = "fp32"  # or "bf16" for the weights themselves, "mixed", or "masters" (bf16 with trainable_dtype)
    lora: int | None = None
    accumulation: int = 1
    optim: str = "adamw_torch_fused"
    batch_size: int = 2
    seq_len: int = 256
    train_every: int = 1

    def __str__(self):
        parts = [self.model, f"{self.n} frozen", self.precision, "checkpointed" * self.checkpointing]
        parts += ["LoRA" * bool(self.lora), "accumulated" * (self.accumulation > 1)]
        parts += [f"train_every={self.train_every}" * (self.train_every > 1)]
        return ", ".join(filter(None, [*parts, self.optim * (self.optim != "adamw_torch_fused")]))


SET_UPS = [
    *(SetUp("dense", n, checkpointing) for n in (0, 4, 7) for checkpointing in (False, True)),
    *(SetUp("MoE", n, checkpointing) for n in (0, 4) for checkpointing in (False, True)),
    SetUp("dense", 0, precision="mixed"),
    SetUp("dense", 4, True, "mixed"),
    SetUp("dense", 4, precision="bf16"),
    SetUp("dense", 2, True, accumulation=2),
    SetUp("dense", 2, True, optim="adamw_torch", seq_len=32),
    SetUp("dense", 0, lora=8),
    SetUp("dense", 4, True, "bf16", lora=8),
    SetUp("MoE", 6, precision="bf16"),
    SetUp("MoE", 4, True, "mixed"),
    SetUp("tied", 0),
    SetUp("tied", 6, True, "bf16"),
    SetUp("wide vocabulary", 0, True),
    SetUp("wide vocabulary", 6),
    SetUp("wide vocabulary", 4, True, "mixed"),
    SetUp("Gemma 2", 4),
    SetUp("Gemma 2", 0, True, "bf16"),
    SetUp("GPT-2", 0),
    SetUp("GPT-2", 5, True),
]


def compare(setup):
    """The measured peak, and the plan."""
    kind, changes = MODELS[setup.model]
    config = transformers.AutoConfig.for_model(kind, **{**BASE, **changes}, dtype="bfloat16")
    dtype = torch.bfloat16 if setup.precision in ("bf16", "masters") else torch.float32
    options = dict(n=setup.n, trainable_dtype="float32" if setup.precision == "masters" else None)
    options["train_every"] = setup.train_every
    settings = dict(
        per_device_train_batch_size=setup.batch_size,
        gradient_accumulation_steps=setup.accumulation,
        gradient_checkpointing=setup.checkpointing,
        bf16=setup.precision in ("mixed", "masters"),
        optim=setup.optim,
        use_cpu=not torch.cuda.is_available(),
    )
    ids = torch.randint(3, config.vocab_size, (8, setup.seq_len), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)} for row in ids]

    def run():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        if setup.model == "MoE" and hasattr(model, "set_experts_implementation"):
            # The kernel of real sizes. For experts this tiny, a GPU would copy one for each token.
            model.set_experts_implementation("grouped_mm")
        for weight in model.parameters():
            weight.data.copy_(weight.data.bfloat16())  # as a Hub model's are
        if setup.lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=setup.lora, target_modules="all-linear"))
        AcceleratorState._reset_state(reset_partial_state=True)
        # The optimizer's state exists from the second step on.
        arguments = transformers.TrainingArguments(
            folder, max_steps=2, save_strategy="no", report_to=[], disable_tqdm=True, **settings
        )
        transformers.Trainer(
            model, arguments, train_dataset=data, callbacks=[FreezeTopN(**options, lint=False)]
        ).train()

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config.save_pretrained(folder)
        shape = dict(seq_len=setup.seq_len, gpus=1, gpu_memory="80GB", dtype=dtype, padded=False, **options)
        plan = plan_memory(folder, **shape, lora_rank=setup.lora, lora_targets="all-linear", **settings)
        gc.collect()
        with allocations() as measured:
            run()
    return measured.peak, plan


def peers(plan, setup):
    from accelerate.commands.estimate import estimate_training_usage
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs

    deepspeed = estimate_zero2_model_states_mem_needs(plan.total_parameters, cpu_offload=False)[1]
    usage = estimate_training_usage(4 * plan.total_parameters, "float32" if setup.precision == "fp32" else "bfloat16")
    return deepspeed, max(usage.values())


def main():
    print(f"Measured on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}\n")
    rows, errors = [], []
    for setup in SET_UPS:
        measured, plan = compare(setup)
        errors.append([estimate / measured - 1 for estimate in (plan.peak_tensor_bytes, *peers(plan, setup))])
        rows.append(f"| {setup} | {measured / 2**20:.1f} | " + " | ".join(f"{e:+.1%}" for e in errors[-1]) + " |")
    print("| Set-up | Measured MiB | hf_freeze | DeepSpeed | accelerate |\n|---|---|---|---|---|", *rows, sep="\n")
    for name, summary in (("Median", statistics.median), ("Largest", max)):
        figures = (f"{summary(map(abs, column)):.1%}" for column in zip(*errors, strict=True))
        print(f"| **{name} error** | | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
