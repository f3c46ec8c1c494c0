"""What a training command asks for, in the words of Trainer, TRL, LLaMA-Factory, ms-swift or axolotl."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..findings import FreezeError
from .parsing import positive_int, split_names, switch
from .settings import DEFAULTS, known_arguments

Flags = Mapping[str, list[str]]  # as split_flags gives them

LENGTHS = ("seq_len", "max_length", "max_seq_length", "model_max_length", "block_size", "cutoff_len", "sequence_len")
_SPELLINGS = {
    "model": "model_name_or_path base_model",
    "dtype": "torch_dtype",
    "method": "finetuning_type train_type tuner_type adapter",
    "use_peft": "use_lora",
    "lora_rank": "lora_r",
    "lora_targets": "lora_target_modules lora_target target_modules",
    "bits": "quantization_bit quant_bits",
    "quant_method": "quantization_method",
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant double_quantization double_quant",
    "attn_implementation": "attn_impl flash_attn",
    "packing": "padding_free sample_packing neat_packing",
    "gpus": "num_processes",
    "nproc_per_node": "num_gpus",
    "nnodes": "num_machines num_nodes",
    "use_liger_kernel": "enable_liger_kernel use_liger liger_fused_linear_cross_entropy",
    "per_device_train_batch_size": "micro_batch_size",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
}
_MEANT = {other: name for name, others in _SPELLINGS.items() for other in others.split()}
_ONLY_IN_TRL = ("dataset_text_field", "assistant_only_loss", "completion_only_loss")
_TRLS_DATA, _TRLS_SETTINGS = {"dataset_name", "datasets"}, {"max_length", "packing", "use_peft", "lora_r", "beta"}
_TRLS_DEFAULTS = {"dtype": "float32", "bf16": "true", "gradient_checkpointing": "true", "chunked_loss": "true"}
_READ = {*_SPELLINGS, *LENGTHS, *_ONLY_IN_TRL}
_READ |= {"load_in_4bit", "load_in_8bit", "chunked_loss", "loss_type", "padded", "flash_attention", "pure_bf16"}
_READ |= {"lora_target_linear", "freeze_trainable_layers", "disable_gradient_checkpointing", "stage", "template"}
_READ |= {"model_init_kwargs", "fsdp_version"}
NAMES = _READ | _MEANT.keys()
_NOT_MODELLED = re.compile(
    r"unsloth|galore|apollo|badam|use_muon|use_dora|parallel|^(tp|cp|sp)_size|modules_to_save|additional_target|"
    r"activation_offload|device_map|auto_find_batch_size|cut_cross_entropy|rlhf_type|^rl$|freeze_parameters|"
    r"unfrozen_parameters|quantize_moe|^gptq$|^use_kt$|^(peft|quant|dist|model_quantization)_config$|^plugins$|"
    r"teacher|reward_model|ref_model"
)
_OFF = ("false", "none", "null", "no", "0", "off")
# Of the frameworks' own flags, those that are about data, files, logs or the values that are learnt.
_WITHOUT_BEARING = re.compile(
    r"dataset|^data_|_(dir|path|file|token|template|workers|num_proc|seed|epochs|steps|ratio)$|^(wandb|swanlab|hub)_|"
    r"^lora_(alpha|dropout|task_type)$|^(max_samples|val_size|val_set_size|plot_loss|system|model_revision)$|"
    r"^(overwrite_cache|bnb_4bit_quant_type|bnb_4bit_compute_dtype|master_addr|master_port|node_rank)$|"
    r"_per_epoch$|^(tokenizer|loss_watchdog|early_stopping)_|^(model_type|strict|special_tokens|eot_tokens)$|"
    r"^(train_on_inputs|group_by_length|eval_sample_packing)$"
)


@dataclass(frozen=True)
class Loading:
    """How the model is loaded and wrapped."""

    dtype: str | None = None
    attention: str | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    bits: int | None = None  # of bitsandbytes
    double_quant: bool = False


@dataclass
class Command:
    model: str | None = None
    lengths: dict[str, int] = field(default_factory=dict)
    loading: Loading = Loading()
    arguments: dict[str, Any] = field(default_factory=dict)  # Trainer's, with what the framework sets unasked
    freezing: dict[str, Any] = field(default_factory=dict)  # what the framework does by itself, as our options
    gpus: int | None = None
    ranks_per_machine: int | None = None
    padded: bool = True
    chunked_loss: bool = False
    not_modelled: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


def as_flags(values: Mapping[Any, Any]) -> dict[str, list[str]]:
    """A job's file, or keywords, as if they had been typed."""

    def word(value: Any) -> str:
        return json.dumps(value, default=str) if isinstance(value, Mapping) else str(getattr(value, "value", value))

    return {
        str(name).replace("-", "_"): list(map(word, value if isinstance(value, (list, tuple)) else [value]))
        for name, value in values.items()
        if value is not None and value not in ([], ())
    }


def as_words(flags: Flags) -> list[str]:
    lines = (
        [f"--{name}={values[0]}"] if len(values) == 1 else [f"--{name}", *values] for name, values in flags.items()
    )
    return [word for line in lines for word in line]


class _Given:
    """Each flag under our name for it. Of two spellings, the later wins."""

    def __init__(self, flags: Flags) -> None:
        self.flags = flags
        self.spelling = {_MEANT.get(name, name): name for name in flags}

    def __contains__(self, name: str) -> bool:
        return name in self.spelling

    def get(self, name: str, parse: Callable[[Any, str], Any] = lambda word, _: word, default: Any = None) -> Any:
        if name not in self.spelling:
            return default
        flag, values = f"--{self.spelling[name]}", self.flags[self.spelling[name]]
        if not values and parse is not switch:
            raise FreezeError(f"{flag} needs a value.")
        return parse(values if parse is split_names else values[0] if values else True, flag)


def read_command(flags: Flags, needs_rank: bool = True) -> Command:
    """Without `needs_rank`, a LoRA run that names none has rank 1."""
    flags = {**flags, **_loading_keywords(flags)}
    given, command = _Given(flags), Command()
    command.model = given.get("model")
    command.lengths = {name: given.get(name, positive_int) for name in LENGTHS if name in given}
    command.arguments = trainer_arguments(flags)
    method = _method(given, command)
    command.loading = _loading(given, method, command, needs_rank)
    command.ranks_per_machine, machines = given.get("nproc_per_node", positive_int), given.get("nnodes", positive_int)
    command.gpus = given.get(
        "gpus", positive_int, command.ranks_per_machine and command.ranks_per_machine * (machines or 1)
    )
    if command.gpus and machines:
        command.ranks_per_machine = max(1, command.gpus // machines)
    is_packed = any(_Given({name: flags[name]}).get("packing", switch) for name in flags)
    command.padded = given.get("padded", switch, not is_packed)
    command.chunked_loss = given.get("chunked_loss", switch, False)
    if is_trls(flags) and "beta" in flags:
        command.not_modelled.append("preference training's pairs and reference model")
    if given.get("stage", default="sft") not in ("sft", "pt"):
        command.not_modelled.append(f"--stage {given.get('stage')}")
    for name, values in flags.items():
        is_off = " ".join(values).lower() in (*_OFF, "1" if name.endswith("_size") else "off")
        if name in NAMES or name in DEFAULTS or (_NOT_MODELLED.search(name) and is_off):
            continue
        (command.not_modelled if _NOT_MODELLED.search(name) else command.unread).append(f"--{name}")
    return command


def is_trls(flags: Flags) -> bool:
    names = flags.keys()
    if names & set(_ONLY_IN_TRL) or flags.get("loss_type") in (["nll"], ["dft"], ["chunked_nll"]):
        return True
    return bool(names & _TRLS_DATA and names & _TRLS_SETTINGS and not names & {"base_model", "block_size"})


def framework_defaults(flags: Flags, also_given: Collection[str] = ()) -> Flags:
    """What TRL does unasked, where Trainer does otherwise."""
    given = {_MEANT.get(name, name).removeprefix("no_") for name in (*flags, *also_given)}
    given |= {"bf16"} if flags.get("fp16") in ([], ["true"], ["True"]) or "fp16" in also_given else set()
    given |= {"gradient_checkpointing"} if "activation_checkpointing" in given else set()
    return {name: [value] for name, value in _TRLS_DEFAULTS.items() if name not in given and is_trls(flags)}


def _loading_keywords(flags: Flags) -> Flags:
    """TRL's, which win over its flags."""
    try:
        return as_flags(dict(json.loads(" ".join(flags.get("model_init_kwargs", ["{}"])))))
    except (ValueError, TypeError, RecursionError) as error:
        raise FreezeError("--model_init_kwargs takes a JSON object.") from error


def has_no_bearing(name: str) -> bool:
    return bool(_WITHOUT_BEARING.search(name))


def trainer_arguments(flags: Flags) -> dict[str, Any]:
    """Those in DEFAULTS, under Trainer's names."""
    named = {_MEANT.get(name, name): values for name, values in flags.items()}
    # axolotl writes "bf16: auto", a way of checkpointing by name, and FSDP's config with no switch.
    switches = ("bf16", "gradient_checkpointing", "torch_compile")
    named |= {name: ["true"] for name in switches if named.get(name) in (["auto"], ["offload"])}
    if "fsdp_version" in flags or {"base_model", "fsdp_config"} <= flags.keys():
        named.setdefault("fsdp", ["full_shard"])
    return known_arguments(as_words(named))


def _method(given: _Given, command: Command) -> str | None:
    """ "full", "freeze", "lora" or "qlora", where a framework says."""
    is_llama_factory = "finetuning_type" in given.flags or ("stage" in given and "template" in given)
    is_swift = given.spelling.get("method") in ("train_type", "tuner_type")
    method = str(given.get("method", default="lora" if is_llama_factory else "")).lower() or None
    if method not in (None, "full", "freeze", "lora", "qlora"):
        command.not_modelled.append(f"--{given.spelling['method']} {method}")
    if is_llama_factory or is_swift:
        command.arguments.setdefault("gradient_checkpointing", not given.get("disable_gradient_checkpointing", switch))
    if is_llama_factory and given.get("pure_bf16", switch):
        command.arguments["bf16"] = True
    elif is_llama_factory and method != "lora":
        command.freezing["trainable_dtype"] = "float32"
    if method == "freeze":
        layers = str(given.get("freeze_trainable_layers", default="2"))
        if layers.startswith("-"):
            command.not_modelled.append(f"--freeze_trainable_layers {layers}")
        else:
            command.freezing |= {"n": -positive_int(layers, "--freeze_trainable_layers"), "also": ("lm_head",)}
    return method


def _loading(given: _Given, method: str | None, command: Command, needs_rank: bool) -> Loading:
    rank, targets = given.get("lora_rank", positive_int), given.get("lora_targets", split_names, ())
    hinted = rank or targets or "lora_alpha" in given
    wanted = given.get("use_peft", switch, method in ("lora", "qlora") if method else bool(hinted))
    if wanted and method and given.spelling.get("method") != "adapter":  # LLaMA-Factory's and ms-swift's defaults
        rank, targets = rank or 8, targets or ("all",)
    if wanted and rank is None and needs_rank:
        raise FreezeError("To plan a LoRA run, give --lora_rank.")
    targets = ("all-linear",) if targets == ("all",) or given.get("lora_target_linear", switch) else targets
    bits = 4 if method == "qlora" else None
    for name in (name for name in given.spelling if name in ("bits", "load_in_4bit", "load_in_8bit")):
        if name == "bits":
            bits = None if str(given.get(name)).lower() in (*_OFF, "16", "32") else given.get(name, positive_int)
        elif given.get(name, switch):
            bits = 4 if name == "load_in_4bit" else 8
        elif name == f"load_in_{bits}bit":
            bits = None
    quantizer = given.get("quant_method", default="bnb")
    if bits and (bits not in (4, 8) or quantizer not in ("bnb", "bitsandbytes")):
        command.not_modelled.append(f"{bits}-bit quantization by {quantizer}")
    attention = "flash_attention_2" if given.get("flash_attention", switch) else given.get("attn_implementation")
    return Loading(
        dtype=given.get("dtype"),
        attention={"disabled": "eager", "auto": None, "fa2": "flash_attention_2"}.get(attention, attention),
        lora_rank=(rank or 1) if wanted else None,
        lora_targets=targets if wanted else (),
        bits=bits,
        double_quant=given.get("bnb_4bit_use_double_quant", switch, method is not None),  # the frameworks' default
    )
