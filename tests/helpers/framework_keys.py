"""The keys that we can write for a framework, and those that its parser takes.

Run in a framework's own environment with its name, this prints the latter.
"""

import ast
import dataclasses
import sys
from itertools import product
from pathlib import Path

_SPELT_IN_ADVICE = ("setting", "option", "python_or_setting", "flags_for", "_change_arguments")


def theirs(framework, task=None):
    if framework == "axolotl":
        from axolotl.integrations.liger.args import LigerArgs
        from axolotl.utils.schemas.config import AxolotlInputConfig

        return {*AxolotlInputConfig.model_fields, *LigerArgs.model_fields}
    if framework == "llamafactory":
        from llamafactory.hparams.parser import _TRAIN_ARGS as classes
    elif framework == "swift":
        from swift.arguments import RLHFArguments, SftArguments

        classes = [SftArguments, RLHFArguments]
    else:
        import trl

        configs = {"sft": [trl.SFTConfig], "dpo": [trl.DPOConfig]}.get(task, [trl.SFTConfig, trl.DPOConfig])
        classes = [trl.ScriptArguments, trl.ModelConfig, trl.DatasetMixtureConfig, *configs]
    return {field.name for kind in classes for field in dataclasses.fields(kind)}


def named_in_advice():
    """Every setting that the source hands to the functions that spell advice."""
    import hf_freeze

    names = set()
    for path in Path(hf_freeze.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text("utf-8"))):
            function = getattr(getattr(call, "func", None), "id", None)
            if function in _SPELT_IN_ADVICE:
                names.update(keyword.arg for keyword in call.keywords if keyword.arg)
            elif function == "name_of" and isinstance(call.args[0], ast.Constant):
                names.add(call.args[0].value)
    return names


def ours(key):
    """Every key of a framework's that advice, a recipe or the keys for data can have."""
    from hf_freeze.config.flags import FLAGS
    from hf_freeze.config.frameworks import FRAMEWORKS
    from hf_freeze.config.job_data import ChatFormat, DataPlace, JobData, Kind

    framework = FRAMEWORKS[key]
    of_recipes = "lora_rank lora_alpha lora_dropout lora_targets bnb_4bit_quant_storage bnb_4bit_use_double_quant"
    of_upkeep = "per_device_eval_batch_size eval_strategy eval_steps save_steps save_total_limit logging_steps"
    names = {*named_in_advice(), *of_recipes.split(), *of_upkeep.split(), "model", "seq_len", "dtype", "learning_rate"}
    parts = [framework.spell(dict.fromkeys(names, value)) for value in (True, False)]
    parts += [*framework.methods.values(), *framework.keys_by_kind.values(), framework.new_job, framework.warm_up(0.1)]
    parts += [framework.all_linear or {}, framework.unpacking_keys("Config"), framework.for_model("m", "llama")]
    chats = [ChatFormat("ours"), *(ChatFormat(None, "<|im_end|>", is_new, True) for is_new in (True, False))]
    parts += [framework.for_chats(chat, "m", "files").keys for chat in chats]
    for kind, is_chat in set(product(Kind, (True, False))) - {(Kind.TEXT, True), (Kind.CHATS, False)}:
        data = JobData(DataPlace("d"), kind, is_chat, "json", ["messages"], True, 0.1, True)
        parts += [framework.for_data(data, "files").keys, framework.for_answers_only(data, chats[-1])]
    return {key for part in parts for key in part} - FLAGS.keys()


if __name__ == "__main__":
    print(*theirs(sys.argv[1]))
