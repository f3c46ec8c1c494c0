"""Which task a command or a job trains for."""

from .frameworks import LLAMA_FACTORY, SWIFT, TRL, Framework
from .tasks import TASK_BY_TRL_KEY, TASK_BY_TRL_LOSS
from .words import FlagReader


def task_name(given: FlagReader, framework: Framework) -> str:
    """Return the name of the command's task, which is not in TASKS if the planner does not know it."""
    if framework is TRL:
        return _task_in_trl(given)
    # `swift rlhf` means DPO unless the job says otherwise.
    name = "dpo" if framework is SWIFT and ("beta" in given or "rpo_alpha" in given) else "sft"
    for key in framework.task_keys:
        name = str(given.text(key, default=name)).lower()
    if framework is LLAMA_FACTORY and name == "dpo" and given.text("pref_loss") in ("orpo", "simpo"):
        return str(given.text("pref_loss"))
    return name


def _task_in_trl(given: FlagReader) -> str:
    loss = given.text("loss_type")
    if loss in TASK_BY_TRL_LOSS:
        return TASK_BY_TRL_LOSS[loss]
    for key, name in TASK_BY_TRL_KEY.items():
        if key in given:
            return name
    if given.text("lora_task_type") == "SEQ_CLS":
        return "reward"
    return "dpo" if loss else "sft"  # DPO has too many losses to list
