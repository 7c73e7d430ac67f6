"""What a converted model's folder has beside its weights."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from devaddr.dtypes import DType
from devaddr.files.atomic import replacing
from devaddr.files.checkpoints import CONFIG
from devaddr.files.quantized import config as quantization

_WEIGHTS = re.compile(
    r"(?!tokenizer\.).*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|onnx|onnx_data|gguf|ot|tflite|index(\.\w+)?\.json)"
)


def copy_other_files(source: str, target: str, dtype: DType | None, is_still_quantized: bool) -> None:
    """The tokenizer and the like; and last the config, which is made to describe the new weights."""
    for name in () if is_still_quantized else quantization.FILES:
        Path(target, name).unlink(missing_ok=True)
    for name in sorted(_other_files(source), key=lambda name: name == CONFIG):
        if is_still_quantized or name not in quantization.FILES:
            data = _config(source, dtype, is_still_quantized) if name == CONFIG else Path(source, name).read_bytes()
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(target, name)) as descriptor, open(descriptor, "wb", closefd=False) as file:
                file.write(data)


def _other_files(folder: str) -> Iterator[str]:
    """Those that are not weights. A subfolder with weights is left out whole, as an earlier checkpoint is."""
    for top in Path(folder).glob("[!.]*"):
        files = [path for path in (top, *top.rglob("[!.]*")) if path.is_file()]
        if not any(_WEIGHTS.fullmatch(path.name) for path in files):
            yield from (str(path.relative_to(folder)) for path in files)


def _config(folder: str, dtype: DType | None, is_still_quantized: bool) -> bytes:
    config = quantization.read_object(folder, CONFIG)
    for section in quantization.sections(config):
        for key in () if is_still_quantized else quantization.KEYS:
            section.pop(key, None)
        for key in {"dtype", "torch_dtype"} & section.keys() if dtype else ():
            section[key] = str(dtype)
    return json.dumps(config, indent=2).encode() + b"\n"
