"""TRL's `trl` command, as of release 1.21."""

from typing import TYPE_CHECKING, Any

from ...versions import is_transformers_4
from ..job_data import ChatFormat, DataPlace, Example, JobData, Kind, Row
from .framework import TEMPLATE_FILE, Framework, JobPart, Keys, only_entry, place_in, without_none

if TYPE_CHECKING:
    from ..words import FlagReader, Flags

SPELLINGS: dict[str, str | None] = {
    "model": "model_name_or_path",
    "lora_rank": "lora_r",
    "lora_targets": "lora_target_modules",
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant",
    "modules_to_save": "lora_modules_to_save",
    "target_parameters": "lora_target_parameters",
    "trainable_token_indices": None,
}
METHODS = {
    "full": {"use_peft": False, "load_in_4bit": False, "load_in_8bit": False},
    "lora": {"use_peft": True, "load_in_4bit": False, "load_in_8bit": False},
    "qlora": {"use_peft": True, "load_in_4bit": True, "load_in_8bit": False},
}
_ONLY_HERE = {"dataset_text_field", "assistant_only_loss", "completion_only_loss"}
_USUAL_HERE = {"max_length", "packing", "use_peft", "lora_r", "beta", "loss_type", "num_generations"}

# The task is named on the command line, so in a job's file only the keys can tell. The first match counts.
_TASK_BY_KEY = {
    "num_generations": "grpo",
    "max_completion_length": "grpo",
    "reward_funcs": "grpo",
    "desirable_weight": "kto",
    "undesirable_weight": "kto",
    "center_rewards_coefficient": "reward",
    "beta": "dpo",
    "precompute_ref_log_probs": "dpo",
    "sync_ref_model": "dpo",
    "f_divergence_type": "dpo",
    "rpo_alpha": "dpo",
    "max_prompt_length": "dpo",
}
_TASK_BY_LOSS = {
    **dict.fromkeys(("nll", "dft", "chunked_nll"), "sft"),
    **dict.fromkeys(("kto", "apo_zero_unpaired"), "kto"),
    **dict.fromkeys(("grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo"), "grpo"),
}
_RATE_BY_TASK = {"dpo": "1e-6", "kto": "1e-6", "grpo": "1e-6", "reward": "1e-4"}


def warm_up_in_trainer(share: float) -> Keys:
    """Return the installed Trainer's key for a warm-up over this share of the steps."""
    return {"warmup_ratio" if is_transformers_4() else "warmup_steps": share}


class Trl(Framework):
    key = program = "trl"
    name = "TRL"
    spellings = {**SPELLINGS, "seq_len": "max_length"}
    methods = METHODS
    takes_fsdp_flag = True
    lora_switch = "use_peft"
    harmless = """accelerate_config assistant_only_loss bnb_4bit_compute_dtype bnb_4bit_quant_type chat_template_path
        completion_only_loss dataset_config dataset_name dataset_num_proc dataset_streaming
        dataset_test_split dataset_text_field dataset_train_split datasets disable_dropout discopop_tau eos_token
        eval_packing f_alpha_divergence_coef ignore_bias_buffers label_smoothing ld_alpha lora_alpha
        lora_task_type loss_weights model_revision packing_strategy pad_token
        ref_model_mixup_alpha ref_model_sync_steps router_aux_loss_coef shuffle_dataset streaming test_split_size
        truncation_mode trust_remote_code use_rslora"""
    harmless_when_off = """activation_offloading dataset_kwargs
        lora_target_parameters precompute_ref_batch_size reward_model_path
        teacher_model_name_or_path teacher_model_path use_dora use_vllm use_weighting"""

    defaults = {
        "seq_len": "1024",
        "dtype": "float32",
        "bf16": "true",
        "gradient_checkpointing": "true",
        "chunked_loss": "true",
    }
    method_defaults = {"lora": {"lora_rank": "16"}}
    task_keys = (*_TASK_BY_KEY, "loss_type")
    data_keys = ("dataset_name", "datasets", "dataset_config", "dataset_train_split", "dataset_test_split")
    held_out_keys = ("test_split_size",)
    template_keys = ("chat_template_path",)
    loads_onto_gpu = "in one process"
    cuts_nothing_at_null = True

    new_job = {"num_train_epochs": 1, "lr_scheduler_type": "cosine"}
    keys_by_kind = {Kind.PAIRS: {"beta": 0.1}}

    def recognises(self, flags: "Flags") -> bool:
        names = set(flags)
        if names & _ONLY_HERE or _TASK_BY_LOSS.get("".join(flags.get("loss_type", ()))) == "sft":
            return True
        return "block_size" not in names and bool(names & {"dataset_name", "datasets"} and names & _USUAL_HERE)

    def implied(self, given: "FlagReader", method: str) -> dict[str, str]:
        return super().implied(given, method) | {"learning_rate": _RATE_BY_TASK.get(self.task(given), "2e-5")}

    def task(self, given: "FlagReader") -> str:
        loss = given.text("loss_type")
        if loss in _TASK_BY_LOSS:
            return _TASK_BY_LOSS[loss]
        for key, name in _TASK_BY_KEY.items():
            if key in given:
                return name
        if given.text("lora_task_type") == "SEQ_CLS":
            return "reward"
        return "dpo" if loss else "sft"  # DPO has too many losses to list

    def splits_long_texts(self, given: "FlagReader", is_data_new: bool) -> bool:
        return given.is_on("packing", default=is_data_new)

    def shares_with_reference(self, given: "FlagReader") -> bool:
        return not given.is_on("sync_ref_model")

    def named_data(self, given: "FlagReader") -> DataPlace | None:
        if "datasets" in given:
            return place_in(only_entry(given.words("datasets")))
        name = given.text("dataset_name")
        return DataPlace(name, given.text("dataset_config"), given.text("dataset_train_split")) if name else None

    def command(self, job: str, task: str, gpus: int) -> str:
        return f"trl {task} --config {job}"

    def warm_up(self, share: float) -> Keys:
        return warm_up_in_trainer(share)

    def can_set_template(self, kind: Kind) -> bool:
        return kind is not Kind.PAIRS

    def row_of(self, example: Example) -> Row:
        return example.as_row()

    def keys_for_other_data(self, own: "Flags", kind: Kind) -> list[str]:
        keys = [*self.data_keys, *_ONLY_HERE]
        is_for_long_texts = own.get("packing_strategy") == ["wrapped"]  # which would tear chats apart
        if kind is Kind.PAIRS or (is_for_long_texts and kind is not Kind.TEXT):
            keys += ["packing", "packing_strategy", "eval_packing"]
        return keys + ["chat_template_path", "eos_token", "pad_token"] * (kind is Kind.PAIRS)

    def for_data(self, data: JobData, folder: str) -> JobPart:
        place = data.place
        if not data.columns:  # a sample
            return JobPart({"dataset_name": place.path})
        entry = {
            "path": data.builder or place.path,
            "name": place.subset,
            "data_files": place.path if data.builder else None,
            "split": place.split,
            "columns": data.columns if data.has_other_columns else None,
        }
        keys: dict[str, Any] = {"datasets": [without_none(entry)]}
        if data.held_out:
            keys["test_split_size"] = data.held_out
        if data.has_long_texts:
            keys |= {"packing": True, "packing_strategy": "wrapped"}
        return JobPart(keys)

    def for_chats(self, chat: ChatFormat, model: str, folder: str) -> JobPart:
        if chat.new_template:
            return JobPart({"chat_template_path": f"{folder}/{TEMPLATE_FILE}"}, {TEMPLATE_FILE: chat.new_template})
        return JobPart({"eos_token": chat.end_token} if chat.has_new_tokens else {})

    def for_answers_only(self, data: JobData, chat: ChatFormat) -> Keys | None:
        if "messages" not in data.columns:
            return {}
        return {"assistant_only_loss": True} if chat.marks_answers else None
