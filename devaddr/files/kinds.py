"""Files that people take for weights or dumps, and that are something else."""

from __future__ import annotations

import os
import re

_UNPACK = "unpack it first"
_EXPORT = "export its weights to safetensors"
_KINDS = {  # by how a file starts
    rb"version https://git-lfs": "a Git LFS pointer, and not the data; run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer, and not the data; run `git annex get`",
    rb"PK\x03\x04.*/data\.pkl": "a file of torch.save; `devaddr convert` makes safetensors of one that holds tensors",
    rb"PK\x03\x04.*\.npy": "a NumPy .npz archive, which is a zip file of .npy files; " + _UNPACK,
    rb"PK\x03\x04": "a zip archive; " + _UNPACK,
    rb"\x80[\x02-\x05][\x8a\x95}c\](]": "a Python pickle, as torch.save once wrote, and those are never loaded",
    rb"\x93NUMPY": "a NumPy .npy file; see load_dump",
    rb'.{4}\0{4}\{"': "a safetensors file; see load_weights",
    rb"GGUF": "a GGUF file; " + _EXPORT,
    rb"\x89HDF\r\n": "an HDF5 file; " + _EXPORT,
    rb".{4}TFL3": "a TensorFlow Lite model; " + _EXPORT,
    rb"\x1f\x8b\x08": "compressed with gzip; " + _UNPACK,
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard; " + _UNPACK,
    rb"\xfd7zXZ": "compressed with xz; " + _UNPACK,
    rb"BZh[1-9]": "compressed with bzip2; " + _UNPACK,
    rb".{257}ustar": "a tar archive; " + _UNPACK,
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "a web page, as a failed download leaves; download it again",
    rb'(\xef\xbb\xbf)?\s*\{\s*"': "JSON text",
}
_BY_SUFFIX = {  # those with no magic number
    ".onnx": "an ONNX model",
    ".msgpack": "a Flax checkpoint",
    ".ckpt": "a checkpoint of TensorFlow or MindSpore",
    ".pb": "a TensorFlow graph",
}


def other_kind(descriptor: int, name: str) -> str | None:
    """What a file is, and what to do about it, for the error of a reader that has refused it."""
    start, suffix = os.pread(descriptor, 512, 0), os.path.splitext(name)[1].lower()
    for pattern, kind in _KINDS.items():
        if re.match(pattern, start, re.DOTALL):
            return f"it is {kind}"
    return f"by its name it is {_BY_SUFFIX[suffix]}; {_EXPORT}" if suffix in _BY_SUFFIX else None
