"""Where a model's folder says how it was quantized."""

from __future__ import annotations

import os
from typing import Any, TypeAlias

from devaddr.errors import FileFormatError
from devaddr.files.checkpoints import CONFIG, read_json

Config: TypeAlias = dict[str, Any]

KEYS = "quantization_config", "compression_config"  # in config.json
FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}  # in AWQ's file


def read_quantization(folder: str) -> Config:
    """With a `quant_method`; or empty, if the folder says nothing."""
    for section in sections(read_object(folder, CONFIG)):
        for key in KEYS:
            if isinstance(found := section.get(key), dict) and found:
                return found
    for name, method in FILES.items():
        if found := read_object(folder, name):
            found = found["quantization"] if isinstance(found.get("quantization"), dict) else found
            return {"quant_method": method} | {_OLD_NAMES.get(key, key): value for key, value in found.items()}
    return {}


def sections(config: Config) -> list[Config]:
    """That of the whole model, and those of its parts, such as `text_config`."""
    return [config, *(part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict))]


def read_object(folder: str, name: str) -> Config:
    if not os.path.exists(path := os.path.join(folder, name)):
        return {}
    if not isinstance(config := read_json(path, "valid JSON"), dict):
        raise FileFormatError(f"{path} is not a JSON object")
    return config
