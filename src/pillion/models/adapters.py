"""PEFT adapters: which of a model's weights are one's own, and what they are called in its file."""

import re
from collections.abc import Mapping
from typing import Any

from pillion.errors import Unsupported, listing

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
WRAPPED = "base_model.model."
"""What a `PeftModel` puts before its base's names. The file has it even if the adapter was added in place."""

_PROMPT = "prompt_encoder"
_HOLDERS = {
    "BOFT": "boft_",
    "FOURIERFT": "fourierft_",
    "HRA": "hra_",
    "IA3": "ia3_",
    "LN_TUNING": "ln_tuning_",
    "LOHA": "hada_",
    "LOKR": "lokr_",
    "LORA": "lora_",
    "OFT": "oft_",
    "PREFIX_TUNING": _PROMPT,
    "PROMPT_TUNING": _PROMPT,
    "TRAINABLE_TOKENS": "trainable_tokens_",
}
"""The methods whose files hold the weights as they train, and how the dicts of those weights are named.

Some others compute what they save, which takes the live model.
"""
_SCALES = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling")


def require_supported(config: Mapping[str, Any], way_out: str) -> None:
    method = f"{config.get('peft_type')}{' with a projection' if config.get('prefix_projection') else ''}"
    if method not in _HOLDERS:
        raise Unsupported(
            f"pillion does not know how PEFT saves an adapter of the type {method}. It knows "
            f"{listing(_HOLDERS, 20)}. {way_out}"
        )


def locate(name: str, configs: Mapping[str, Mapping[str, Any]]) -> tuple[str, str] | None:
    """The adapter that a weight belongs to, and its name in that one's file. None for a weight of the base.

    The configs have passed `require_supported`.
    """
    for adapter, config in configs.items():
        holder = _HOLDERS[config["peft_type"]]
        pattern = rf"((?:.*\.)?(?:{holder}\w*|modules_to_save|trainable_tokens_\w+))\.{re.escape(adapter)}(\..*|)"
        if match := re.fullmatch(pattern, name):
            before, after = match[1], match[2]
            if before == _PROMPT:
                return adapter, "prompt_embeddings"
            return adapter, before.removesuffix(".modules_to_save") + after * (not before.endswith("magnitude_vector"))
    return None


def without_doubles(saved: dict[str, Any]) -> dict[str, Any]:
    """With `bias="all"`, PEFT saves the bias of a module in `modules_to_save` under two names, and reads one."""
    doubles = {
        name for name in saved if ".modules_to_save." in name and name.replace(".modules_to_save.", ".") in saved
    }
    return {name: value for name, value in saved.items() if name not in doubles}


def other_scales(saved: Mapping[str, Any], live: Mapping[str, Any]) -> list[str]:
    """The settings that change what equal weights compute, and that no shape would give away."""
    shared = (name for name in _SCALES if name in saved and name in live)
    return [f"{name} ({live[name]} here, {saved[name]} there)" for name in shared if saved[name] != live[name]]
