"""Each framework's spellings and defaults, in one table that serves to read its jobs and to write them.

They are from the source of TRL 1.20, LLaMA-Factory 0.9.5, axolotl 0.19 and ms-swift 4.6.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Keys = Mapping[str, Any]  # entries of a job's file; None says that a key has to go
ALL_LINEAR = ("all-linear",)
_SAMPLE_DATA = "yahma/alpaca-cleaned"


@dataclass(frozen=True)
class Framework:
    """How one framework names, reads and starts a job. Settings that are not `Keys` go by our names."""

    key: str  # as --for takes it
    name: str
    program: str  # the start of its command's name, or of its package's
    start: str  # the command for a {job}, a {task} and a number of {gpus}
    spellings: Mapping[str, str | None]  # where its name for a setting is not ours; None if it has no such setting
    methods: Mapping[str, Keys]  # what asks for "full", "lora" and "qlora"
    new_job: Keys  # what a job needs beside the model and the recipe
    sample_data: Keys  # for a new job that names no data
    start_alone: str | None = None  # the command for one GPU, if that is another
    defaults: Mapping[str, str] = field(default_factory=dict)  # where they are not Trainer's
    method_defaults: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    samples_per_step: int | None = None  # its default accumulation is what gives this many
    task_keys: tuple[str, ...] = ()  # which name what is trained, such as "dpo"
    all_linear: Keys | None = None  # LoRA on every linear layer, if that is not a list with peft's word for it
    joins_lists: bool = False  # it takes names as one text, with commas
    switches: Mapping[tuple[str, bool], Keys] = field(default_factory=dict)  # those that it says in another way
    words: Mapping[tuple[str, str], str] = field(default_factory=dict)  # its own for a setting's value
    # When it loads the model straight onto the GPU, which no framework does under ZeRO-3 or FSDP.
    loads_onto_gpu: Literal["never", "in one process", "always"] = "always"
    takes_json: bool = True
    takes_fsdp_flag: bool = False  # Trainer's own "full_shard auto_wrap"

    def spelling(self, name: str) -> str | None:
        """Return its name for a setting of ours, or None if it has no such setting."""
        return self.spellings.get(name, name)

    def spell(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keys of a job that say these settings."""
        keys: dict[str, Any] = {}
        for name, value in settings.items():
            spelling = self.spelling(name)
            if name == "method":
                keys |= self.methods[value]
            elif isinstance(value, bool) and (name, value) in self.switches:
                keys |= self.switches[name, value]
            elif name == "lora_targets" and value == ALL_LINEAR and self.all_linear:
                keys |= self.all_linear
            elif spelling and isinstance(value, tuple):
                keys[spelling] = ",".join(value) if self.joins_lists else list(value)
            elif spelling and isinstance(value, str):
                keys[spelling] = self.words.get((name, value), value)
            elif spelling:
                keys[spelling] = value
        return keys


_TRL_SPELLINGS = {
    "model": "model_name_or_path",
    "lora_rank": "lora_r",
    "lora_targets": "lora_target_modules",
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant",
}
_TRL_METHODS = {
    "full": {"use_peft": False, "load_in_4bit": False, "load_in_8bit": False},
    "lora": {"use_peft": True, "load_in_4bit": False, "load_in_8bit": False},
    "qlora": {"use_peft": True, "load_in_4bit": True, "load_in_8bit": False},
}

# A script of the user's own. It has the keys of transformers' run_clm.py, and TRL's for what that lacks.
TRAINER = Framework(
    key="trainer",
    name="Trainer",
    program="",
    start="torchrun --nproc-per-node {gpus} train.py {job}",
    start_alone="train.py {job}",
    spellings={**_TRL_SPELLINGS, "seq_len": "block_size"},
    methods=_TRL_METHODS,
    new_job={"output_dir": "out", "do_train": True, "num_train_epochs": 1, "lr_scheduler_type": "cosine"},
    sample_data={"dataset_name": "stanfordnlp/imdb"},
    loads_onto_gpu="never",
    takes_fsdp_flag=True,
)
TRL = Framework(
    key="trl",
    name="TRL",
    program="trl",
    start="trl {task} --config {job}",
    spellings={**_TRL_SPELLINGS, "seq_len": "max_length"},
    methods=_TRL_METHODS,
    new_job={"output_dir": "out", "num_train_epochs": 1, "lr_scheduler_type": "cosine"},
    sample_data={"dataset_name": "trl-lib/Capybara"},
    defaults={
        "seq_len": "1024",
        "dtype": "float32",
        "bf16": "true",
        "gradient_checkpointing": "true",
        "chunked_loss": "true",
        "learning_rate": "2e-5",
    },
    method_defaults={"lora": {"lora_rank": "16"}},
    loads_onto_gpu="in one process",
    takes_fsdp_flag=True,
)
LLAMA_FACTORY = Framework(
    key="llamafactory",
    name="LLaMA-Factory",
    program="llamafactory",
    start="llamafactory-cli train {job}",
    spellings={
        "model": "model_name_or_path",
        "seq_len": "cutoff_len",
        "dtype": None,  # it loads the files' own
        "method": "finetuning_type",
        "lora_targets": "lora_target",
        "bits": "quantization_bit",
        "quant_method": "quantization_method",
        "bnb_4bit_use_double_quant": "double_quantization",
        "attn_implementation": "flash_attn",
        "use_liger_kernel": "enable_liger_kernel",
        "modules_to_save": "additional_target",
    },
    methods={
        "full": {"finetuning_type": "full", "quantization_bit": None},
        "lora": {"finetuning_type": "lora", "quantization_bit": None},
        "qlora": {"finetuning_type": "lora", "quantization_bit": 4, "quantization_method": "bnb"},
    },
    new_job={
        "stage": "sft",
        "do_train": True,
        "output_dir": "out",
        "num_train_epochs": 1,
        "lr_scheduler_type": "cosine",
    },
    sample_data={"dataset": _SAMPLE_DATA, "dataset_dir": "ONLINE"},
    defaults={"seq_len": "2048", "method": "lora", "bnb_4bit_use_double_quant": "true"},
    method_defaults={"lora": {"lora_rank": "8", "lora_targets": "all"}},
    task_keys=("stage",),
    all_linear={"lora_target": "all"},
    joins_lists=True,
    switches={
        ("gradient_checkpointing", True): {"disable_gradient_checkpointing": False},
        ("gradient_checkpointing", False): {"disable_gradient_checkpointing": True, "gradient_checkpointing": False},
    },
    words={
        ("attn_implementation", "eager"): "disabled",
        ("attn_implementation", "flash_attention_2"): "fa2",
        ("attn_implementation", "flash_attention_3"): "fa3",
    },
    takes_json=False,
    takes_fsdp_flag=True,
)
LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
_AXOLOTL_LIGER = ("liger_fused_linear_cross_entropy", "liger_rms_norm", "liger_glu_activation")
AXOLOTL = Framework(
    key="axolotl",
    name="axolotl",
    program="axolotl",
    start="axolotl train {job}",
    spellings={
        "model": "base_model",
        "seq_len": "sequence_len",
        "dtype": None,  # it loads the one of its mixed precision
        "method": "adapter",
        "lora_rank": "lora_r",
        "lora_targets": "lora_target_modules",
        "packing": "sample_packing",
        "use_liger_kernel": _AXOLOTL_LIGER[0],
        "per_device_train_batch_size": "micro_batch_size",
        "optim": "optimizer",
        "lr_scheduler_type": "lr_scheduler",
        "num_train_epochs": "num_epochs",
        "modules_to_save": "lora_modules_to_save",
    },
    methods={
        "full": {"adapter": None, "load_in_4bit": False, "load_in_8bit": False},
        "lora": {"adapter": "lora", "load_in_4bit": False, "load_in_8bit": False},
        "qlora": {"adapter": "qlora", "load_in_4bit": True, "load_in_8bit": False},
    },
    new_job={"output_dir": "out", "num_epochs": 1},
    sample_data={"datasets": [{"path": _SAMPLE_DATA, "type": "alpaca"}]},
    defaults={
        "seq_len": "512",
        "method": "full",
        "bf16": "true",
        "per_device_train_batch_size": "1",
        "bnb_4bit_use_double_quant": "true",
    },
    task_keys=("rl",),
    all_linear={"lora_target_linear": True},
    switches={("use_liger_kernel", True): {"plugins": [LIGER_PLUGIN], **dict.fromkeys(_AXOLOTL_LIGER, True)}},
    takes_json=False,
)
SWIFT = Framework(
    key="swift",
    name="ms-swift",
    program="swift",
    start="env NPROC_PER_NODE={gpus} swift {task} {job}",
    start_alone="swift {task} {job}",
    spellings={
        "seq_len": "max_length",
        "dtype": "torch_dtype",
        "method": "tuner_type",
        "lora_targets": "target_modules",
        "bits": "quant_bits",
        "attn_implementation": "attn_impl",
    },
    methods={
        "full": {"tuner_type": "full", "quant_method": None, "quant_bits": None},
        "lora": {"tuner_type": "lora", "quant_method": None, "quant_bits": None},
        "qlora": {"tuner_type": "lora", "quant_method": "bnb", "quant_bits": 4},
    },
    new_job={"use_hf": True, "output_dir": "out", "num_train_epochs": 1},
    sample_data={"dataset": _SAMPLE_DATA},
    defaults={
        "method": "lora",
        "dtype": "auto",
        "bf16": "true",
        "gradient_checkpointing": "true",
        "per_device_train_batch_size": "1",
        "bnb_4bit_use_double_quant": "true",
    },
    method_defaults={
        "full": {"learning_rate": "1e-5"},
        "lora": {"learning_rate": "1e-4", "lora_rank": "8", "lora_targets": "all-linear"},
    },
    samples_per_step=16,
    task_keys=("rlhf_type",),
)
FRAMEWORKS = {framework.key: framework for framework in (TRL, LLAMA_FACTORY, AXOLOTL, SWIFT, TRAINER)}

ONLY_IN_TRL = {"dataset_text_field", "assistant_only_loss", "completion_only_loss"}
_USUAL_IN_TRL = {"max_length", "packing", "use_peft", "lora_r", "beta", "loss_type", "num_generations"}
# A script of the user's own may well have a --model and a --dataset, but hardly one of these too.
_USUAL_IN_SWIFT = """torch_dtype split_dataset_ratio val_dataset freeze_vit attn_impl quant_bits use_hf model_author
    lazy_tokenize load_from_cache_file""".split()


def framework_of(keys: Collection[str]) -> Framework:
    """Return the framework that a job's keys, or a command's flags, look written for. TRAINER if there is none."""
    names = set(keys)
    if "finetuning_type" in names or len(names & {"stage", "template", "cutoff_len", "dataset_dir"}) > 1:
        return LLAMA_FACTORY
    if {"model_name_or_path", "dataset"} <= names and names & {"template", "cutoff_len"}:
        return LLAMA_FACTORY
    if names & {"tuner_type", "train_type", "rlhf_type"}:
        return SWIFT
    if {"model", "dataset"} <= names and names.intersection(_USUAL_IN_SWIFT):
        return SWIFT
    # A script after alpaca-lora's has a --base_model and a --lora_r too, and needs no `adapter` to turn LoRA on.
    is_lora_script = "lora_r" in names and not names & {"sequence_len", "datasets"}
    if "adapter" in names or ("base_model" in names and not is_lora_script):
        return AXOLOTL
    if names & ONLY_IN_TRL:
        return TRL
    if "block_size" not in names and names & {"dataset_name", "datasets"} and names & _USUAL_IN_TRL:
        return TRL
    return TRAINER
