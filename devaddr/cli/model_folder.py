"""What a converted model's folder has beside its weights."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from devaddr.dtypes import DType
from devaddr.files.atomic import replacing
from devaddr.files.checkpoints import CONFIG
from devaddr.files.quantized import config as quantization

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|onnx|onnx_data|gguf|ot|tflite|index(\.\w+)?\.json)")


def copy_other_files(source: str, target: str, dtype: DType | None, is_still_quantized: bool) -> None:
    """The tokenizer and the like; and last the config, which is made to describe the new weights."""
    for name in () if is_still_quantized else quantization.FILES:
        Path(target, name).unlink(missing_ok=True)
    for path in sorted(Path(source).iterdir(), key=lambda path: path.name == CONFIG):
        is_outdated = path.name in quantization.FILES and not is_still_quantized
        if path.is_file() and not (path.name.startswith(".") or _WEIGHTS.fullmatch(path.name) or is_outdated):
            data = _config(source, dtype, is_still_quantized) if path.name == CONFIG else path.read_bytes()
            with (
                replacing(os.path.join(target, path.name)) as descriptor,
                open(descriptor, "wb", closefd=False) as file,
            ):
                file.write(data)


def _config(folder: str, dtype: DType | None, is_still_quantized: bool) -> bytes:
    config = quantization.read_object(folder, CONFIG)
    for section in quantization.sections(config):
        for key in () if is_still_quantized else quantization.KEYS:
            section.pop(key, None)
        for key in {"dtype", "torch_dtype"} & section.keys() if dtype else ():
            section[key] = str(dtype)
    return json.dumps(config, indent=2).encode() + b"\n"
