"""Adds the keys that transformers 4 reads to the config files that transformers 5 writes.

Many servers and converters still use version 4, which silently takes a default for a key that has been renamed.
"""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from treadle.internals.transformers import PATH_KEY

_NOT_INHERITED = (PATH_KEY, "quantization_config")
_ONCE_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")  # Version 5 has moved these into `rope_parameters`.


def config_with_older_names(saved: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved config.json with version 4's keys, and with the keys of the `original` file that it lacks."""
    if original.get("model_type") != saved.get("model_type"):
        original = original.get("text_config") or {}
    settings = _older_rope_keys(saved.get("rope_parameters") or {})
    settings |= {key: value for key, value in original.items() if key not in _NOT_INHERITED}
    for key, value in saved.items():
        if key.endswith("_config") and isinstance(value, dict):
            original_part = original.get(key) or {}
            settings[key] = config_with_older_names(value, value | original_part)
        else:
            settings[key] = value
    if "dtype" in saved:
        settings["torch_dtype"] = saved["dtype"]
    return settings


def _older_rope_keys(rope: Mapping[str, Any]) -> dict[str, Any]:
    if "rope_theta" not in rope:
        return {}  # Each kind of layer has its own settings, under older names that only the original file knows.
    keys = {key: rope[key] for key in _ONCE_AT_TOP_LEVEL if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in keys}
    if scaling.get("rope_type", "default") != "default":
        keys["rope_scaling"] = scaling
    return keys


def tokenizer_config_with_older_names(saved: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """Return a saved tokenizer_config.json in the form that both versions read."""
    settings = dict(saved)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", tokenizer.model_input_names)
    return settings
