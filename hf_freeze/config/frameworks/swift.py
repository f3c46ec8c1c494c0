"""ms-swift, as of release 4.6."""

import math
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ..job_data import ChatFormat, DataPlace, Example, JobData, Kind, Row
from ..parsing import dtype_name
from .framework import Framework, JobPart, Keys

if TYPE_CHECKING:
    from ..words import FlagReader, Flags

PLAIN_TEMPLATE = "default"
_SAMPLES_PER_STEP = 16  # its default accumulation is what gives this many
# A script of the user's own may well have a --model and a --dataset, but hardly one of these too.
_USUAL_HERE = """torch_dtype split_dataset_ratio val_dataset freeze_vit attn_impl quant_bits use_hf model_author
    lazy_tokenize load_from_cache_file""".split()
_PLAIN_COLUMNS = {
    Kind.TEXT: {"text": "response"},
    Kind.COMPLETIONS: {"prompt": "query", "completion": "response"},
    Kind.PAIRS: {"prompt": "query", "chosen": "response", "rejected": "rejected_response"},
}
# It knows a model by its name. For any other name it refuses these types unless it is told the type and a template.
_AMBIGUOUS_TYPES = ("llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3")
_NAMES_IT_KNOWS = ("deepseek", "gemma", "llama", "meta-llama", "mistral", "mixtral", "phi", "qwen", "yi")
_TEMPLATE_BY_END = {"<|im_end|>": "chatml", "<|eot_id|>": "llama3", "<end_of_turn>": "gemma"}


def _has_known_name(model: str) -> bool:
    return PurePath(model).name.lower().startswith(_NAMES_IT_KNOWS)


class Swift(Framework):
    key = program = "swift"
    name = "ms-swift"
    spellings = {
        "seq_len": "max_length",
        "dtype": "torch_dtype",
        "method": "tuner_type",
        "lora_targets": "target_modules",
        "bits": "quant_bits",
        "attn_implementation": "attn_impl",
        "trainable_token_indices": None,
        "eos_token": None,
    }
    methods = {
        "full": {"tuner_type": "full", "quant_method": None, "quant_bits": None},
        "lora": {"tuner_type": "lora", "quant_method": None, "quant_bits": None},
        "qlora": {"tuner_type": "lora", "quant_method": "bnb", "quant_bits": 4},
    }
    harmless = """acc_strategy add_version agent_template aligner_lr cached_dataset cached_val_dataset check_model
        columns create_checkpoint_symlink custom_dataset_info dataset_shuffle disable_auto_column_mapping
        download_mode early_stop_interval freeze_aligner freeze_vit interleave_prob lazy_tokenize load_args
        load_data_args load_from_cache_file lorap_lr_ratio loss_scale max_epochs max_pixels max_shard_size
        model_author model_name model_type packing_num_proc padding_side response_prefix resume_only_model
        shuffle_buffer_size split_dataset_ratio stopping_strategy swanlab_exp_name swanlab_token system
        template_backend train_dataloader_shuffle truncation_strategy use_chat_template use_hf use_logits_to_keep
        val_dataset val_dataset_shuffle vit_lr"""
    harmless_when_off = """adapters deepspeed_autotp_size external_plugins freeze_llm freeze_parameters
        freeze_parameters_ratio freeze_parameters_regex lisa_activated_layers lora_bias new_special_tokens
        sequence_parallel_size target_parameters teacher_model trainable_parameters trainable_parameters_regex"""

    defaults = {
        "method": "lora",
        "dtype": "auto",
        "bf16": "true",
        "gradient_checkpointing": "true",
        "per_device_train_batch_size": "1",
        "bnb_4bit_use_double_quant": "true",
    }
    method_defaults = {
        "full": {"learning_rate": "1e-5"},
        "lora": {"learning_rate": "1e-4", "lora_rank": "8", "lora_targets": "all-linear"},
    }
    task_keys = ("rlhf_type", "beta", "rpo_alpha")
    data_keys = ("dataset", "cached_dataset", "columns", "disable_auto_column_mapping")
    held_out_keys = ("split_dataset_ratio", "val_dataset")
    template_keys = ("template",)
    evaluates_what_is_held_out = True

    new_job = {"use_hf": True, "add_version": False, "num_train_epochs": 1}
    keys_by_kind = {Kind.PAIRS: {"rlhf_type": "dpo"}}

    def recognises(self, flags: "Flags") -> bool:
        names = set(flags)
        if names & {"tuner_type", "train_type", "rlhf_type"}:
            return True
        return {"model", "dataset"} <= names and bool(names.intersection(_USUAL_HERE))

    def implied(self, given: "FlagReader", method: str) -> dict[str, str]:
        defaults = super().implied(given, method)
        if dtype_name(given.text("dtype")) in ("float16", "float32") and "bf16" not in given:
            defaults |= {"bf16": "false", "fp16": "true"}
        return defaults

    def samples_per_step(self, given: "FlagReader", gpus: int) -> int | None:
        return math.ceil(_SAMPLES_PER_STEP / gpus)

    def eval_batch_size(self, given: "FlagReader") -> int:
        return 1

    def splits_long_texts(self, given: "FlagReader", is_data_new: bool) -> bool:
        return is_data_new or given.text("truncation_strategy") == "split"

    def task(self, given: "FlagReader") -> str:
        # `swift rlhf` means DPO unless the job says otherwise.
        usual = "dpo" if "beta" in given or "rpo_alpha" in given else "sft"
        return str(given.text("rlhf_type", default=usual)).lower()

    def named_data(self, given: "FlagReader") -> DataPlace | None:
        names = given.words("dataset")
        if len(names) != 1 or "#" in names[0]:  # which takes only so many rows
            return None
        return DataPlace(names[0])

    def command(self, job: str, task: str, gpus: int) -> str:
        start = f"swift {'sft' if task == 'sft' else 'rlhf'} {job}"
        return start if gpus == 1 else f"env NPROC_PER_NODE={gpus} {start}"

    def row_of(self, example: Example) -> Row:
        if example.is_chat and example.kind is Kind.PAIRS:
            rejected = Example(Kind.COMPLETIONS, example.prompt, example.rejected)
            return {"messages": example.messages, "rejected_messages": rejected.messages}
        return super().row_of(example)

    def can_read(self, split: str | None) -> bool:
        return split is None

    def keys_for_other_data(self, own: "Flags", kind: Kind) -> list[str]:
        was_plain_text = "".join(own.get("use_chat_template", ())).lower() == "false"
        for_plain_text = ["template", "use_chat_template", "loss_scale", "truncation_strategy"]
        return [*self.data_keys, *(for_plain_text if was_plain_text else ())]

    def for_data(self, data: JobData, folder: str) -> JobPart:
        place = data.place
        keys: dict[str, Any] = {"dataset": f"{place.path}:{place.subset}" if place.subset else place.path}
        if data.held_out:
            keys["split_dataset_ratio"] = data.held_out
        if data.has_other_columns:  # it would take an "answer" or a "text" for the response
            keys["disable_auto_column_mapping"] = True
        if not data.is_chat:
            keys |= {"columns": _PLAIN_COLUMNS[data.kind], "template": PLAIN_TEMPLATE, "use_chat_template": False}
        if data.kind is Kind.TEXT:
            keys |= {"loss_scale": "all", "truncation_strategy": "split"}
        return JobPart(keys)

    def for_chats(self, chat: ChatFormat, model: str, folder: str) -> JobPart:
        """It saves no template, so `hf-freeze export` adds the one that is equal to PLAIN_TEMPLATE."""
        if chat.new_template:
            return JobPart({"template": PLAIN_TEMPLATE, "system": ""})
        name = _TEMPLATE_BY_END.get(chat.end_token or "")
        return JobPart({"template": name} if name and not _has_known_name(model) else {})

    def for_answers_only(self, data: JobData, chat: ChatFormat) -> Keys | None:
        return {"loss_scale": "last_round"} if data.is_chat and data.kind is Kind.COMPLETIONS else {}

    def for_model(self, model: str, model_type: str) -> Keys:
        return {"model_type": model_type} if model_type in _AMBIGUOUS_TYPES and not _has_known_name(model) else {}
