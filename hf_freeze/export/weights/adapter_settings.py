"""An adapter's settings, and which of them a merge can honour."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...checkpoints.files.stored_tensors import Damaged, read_json
from ...findings import FreezeError
from ...models.adapters import ADAPTER_CONFIG
from ...text import cause, some
from ...versions import require_extra

if TYPE_CHECKING:
    from peft import LoraConfig

# With these, a merge into the stored base would not give the model that trained.
_CANNOT_BE_MERGED = """layer_replication alora_invocation_tokens arrow_config megatron_config use_qalora kasa_config
    monteclora_config""".split()
# Other starts, such as PiSSA's, change the base's weights, so the adapter belongs to a base that was never saved.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Return an adapter's settings."""
    if not (folder / ADAPTER_CONFIG).exists():
        raise FreezeError(
            f"{folder} holds an adapter without its {ADAPTER_CONFIG}. Write that there, with "
            "LoraConfig(...).save_pretrained() and the settings that it was trained with."
        )
    try:
        return read_json(folder / ADAPTER_CONFIG)
    except (Damaged, OSError) as problem:
        raise FreezeError(f"{folder / ADAPTER_CONFIG} {problem}.") from problem


def lora_config(settings: dict[str, Any]) -> "LoraConfig":
    """Build peft's config for a merge, or refuse by name what cannot be merged."""
    require_extra("peft", "Merging an adapter")
    from peft import LoraConfig

    if settings.get("peft_type") != "LORA":
        raise FreezeError(f"The adapter is of the kind {settings.get('peft_type')}, and export takes only LoRA.")
    for name in _CANNOT_BE_MERGED:
        if settings.get(name):
            raise FreezeError(f"An adapter with {name} cannot be exported. Serve or share its folder as it is.")
    start = str(settings.get("init_lora_weights", True)).lower()
    if start not in _STARTS_THAT_KEEP_THE_BASE:
        raise FreezeError(
            f"init_lora_weights={start!r} may have changed the base model, so this adapter cannot be exported. "
            "Convert it to plain LoRA with peft's path_initial_model_for_weight_conversion, or merge it with peft."
        )
    unknown = [name for name, value in settings.items() if value and name not in LoraConfig.__dataclass_fields__]
    if set(unknown) - {"peft_version"}:
        raise FreezeError(f"The adapter has {some(unknown)}, which this peft does not know. Upgrade peft.")
    known = {name: value for name, value in settings.items() if name in LoraConfig.__dataclass_fields__}
    known["task_type"] = None  # its wrappers add nothing to a merge
    try:
        return LoraConfig(**known)
    except (TypeError, ValueError) as error:
        raise FreezeError(f"peft refuses the adapter's {ADAPTER_CONFIG}: {cause(error)}") from error
