"""How each tool names and packs the parts of a quantized weight, which is `[outputs, inputs]`.

A block's size comes from the config. The shapes cannot tell it where the last block is ragged.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from devaddr import dtypes
from devaddr.dtypes import BYTE, DType
from devaddr.errors import FileFormatError
from devaddr.files.checkpoints import Scaled, Stored
from devaddr.files.quantized.config import Config
from devaddr.files.quantized.derived import gathered, integers, translated
from devaddr.layout.format import PLAIN, from_record
from devaddr.layout.layout import device_layout
from devaddr.layout.pattern import Index
from devaddr.layout.scaled_plan import Rule
from devaddr.layout.scaling import Parts, Scaling, block_of

Block: TypeAlias = tuple[int | None, ...]
Reader: TypeAlias = Callable[["Module"], Stored | Scaled]

_E2M1, _E4M3, _E8M0 = map(dtypes.resolve, ("float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"))


class UnknownSchemeError(FileFormatError):
    """The checkpoint may be sound, but we do not know how to scale it."""


class Module:
    """The tensors whose names start with `prefix`. It notes those that are taken as parts."""

    def __init__(self, tensors: Mapping[str, Stored], prefix: str, path: str) -> None:
        self._tensors, self.prefix, self.path = tensors, prefix, path
        self.taken: list[str] = []

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self._tensors

    def __getitem__(self, suffix: str) -> Stored:
        if suffix not in self:
            raise UnknownSchemeError(f"{self.prefix + suffix!r} is missing")
        self.taken.append(self.prefix + suffix)
        return self._tensors[self.prefix + suffix]

    def get(self, suffix: str, required: bool = False) -> Stored | None:
        return self[suffix] if required or suffix in self else None

    def drop(self, suffix: str) -> None:
        """Take a part that adds nothing to the weight, if it is there."""
        self.get(suffix)


def weights_of(tensors: Mapping[str, Stored], config: Config) -> Iterator[tuple[str, Module, Reader]]:
    """For each tensor of scales: the name of its weight, its module, and the function that joins it."""
    method = str(config.get("quant_method") or ("modelopt" if "quant_algo" in config else "")).lower()
    if not method:
        raise UnknownSchemeError("the config names no quant_method")
    if method not in _METHODS:
        raise UnknownSchemeError(f"devaddr does not know the quant_method {method!r}, only {', '.join(_METHODS)}")
    scales, weight, read = _METHODS[method]
    for name, stored in tensors.items():
        if found := re.fullmatch(scales, name):
            yield found.expand(weight), Module(tensors, found[1], stored.region.name), partial(read, config)


def _fp8(config: Config, module: Module) -> Scaled:
    values = module[""]
    if values.layout.dtype.kind != "float":
        raise UnknownSchemeError(f"devaddr does not know {values.layout.dtype} values under the quant_method 'fp8'")
    scales, block = module.get("_scale_inv") or module["_scale"], config.get("weight_block_size")
    if not block and config["quant_method"] == "fbgemm_fp8":
        block = [None]
    elif not block:  # one scale for the tensor, or for each of its experts
        shape, count = values.layout.shape, scales.layout.stored_size
        if count > 1 and (len(shape) < 3 or count != shape[0]):
            raise UnknownSchemeError(f"the config has no weight_block_size for scales of shape {scales.layout.shape}")
        block = [None] * (len(shape) - (count > 1))
        scales = _viewed(scales, (count, *(1,) * (len(shape) - 1)), scales.layout.dtype)
    return _scaled(values, _sizes(block), scales)


def _modelopt(config: Config, module: Module) -> Scaled:
    values, scales, algorithm = module["weight"], module["weight_scale"], config.get("quant_algo")
    if algorithm == "FP8":
        return _scaled(values, (None,) * len(values.layout.shape), scales)
    if algorithm != "NVFP4":
        raise UnknownSchemeError(f"devaddr does not know ModelOpt's quant_algo {algorithm!r}, only NVFP4 and FP8")
    groups = [_section(group, "weights") for group in _section(config, "config_groups").values()]
    size = config.get("group_size") or next((group.get("group_size") for group in groups), None) or 16
    return _scaled(_in_pairs(values), _sizes([size]), scales, tensor_scale=module["weight_scale_2"])


def _mxfp4(config: Config, module: Module) -> Scaled:
    """transformers holds gpt-oss's experts as `[experts, inputs, outputs]`, so its checkpoints are read that way."""
    blocks, scales = module["blocks"], module["scales"]
    if len(blocks.layout.shape) < 3:
        raise FileFormatError(f"its blocks have shape {blocks.layout.shape}, expected [..., outputs, groups, 16]")
    *outer, outputs, groups, _ = blocks.layout.shape
    if module.prefix.endswith("."):  # OpenAI's own files
        return _scaled(_viewed(blocks, (*outer, outputs, 32 * groups), _E2M1), (32,), scales)
    transposed = "... k n -> ... n k"
    _check_shape("scales", scales, (*outer, outputs, groups))
    values = _viewed(blocks, (*outer, 32 * groups, outputs), _E2M1, transposed)
    return _scaled(values, (32, 1), _viewed(scales, (*outer, groups, outputs), _E8M0, transposed))


def _compressed_tensors(config: Config, module: Module) -> Stored | Scaled:
    if config.get("transform_config"):
        raise UnknownSchemeError("devaddr does not know the transform_config of compressed-tensors")
    name = module.prefix.rstrip(".")
    if not (groups := _groups_for(name, config)):
        raise UnknownSchemeError(f"no config group targets {name!r}")
    # A checkpoint does not say a module's class, so the parts have to tell which of these groups is meant.
    matching = [group for group in groups if _is_symmetric(group) != ("weight_zero_point" in module)]
    fits, failures = [], []
    for group in matching or groups:
        try:
            fits.append(_of_group(group, group.get("format") or config.get("format"), module))
        except FileFormatError as error:
            failures.append(error)
    if not fits:
        raise failures[0]
    if len({block_of(fit.scaling, fit.parts.values.layout.shape) for fit in fits if isinstance(fit, Scaled)}) > 1:
        raise UnknownSchemeError(f"several config groups fit {name!r}, each with another size of block")
    return fits[0]


def _is_symmetric(group: Config) -> bool:
    return bool(_section(group, "weights").get("symmetric", True))


def _groups_for(name: str, config: Config) -> list[Config]:
    """Those that name the module; else those with a regular expression for it; else those of a class."""
    groups = [group for group in _section(config, "config_groups").values() if _section(group, "weights")]
    tests: list[Callable[[str], object]] = [
        lambda target: target == name,
        lambda target: target.startswith("re:") and _matches(target[3:], name),
        lambda target: target.isidentifier() and not target.islower(),
    ]
    found = ([group for group in groups if any(map(test, _targets(group)))] for test in tests)
    return next(filter(None, found), [])


def _targets(group: Config) -> list[str]:
    targets = group.get("targets") or []
    return [str(target) for target in (targets if isinstance(targets, list) else [targets])]


def _matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.match(pattern, name))
    except re.error as error:
        raise FileFormatError(f"the target {pattern!r} is not a regular expression: {error}") from None


def _of_group(group: Config, format: object, module: Module) -> Stored | Scaled:
    weights, scales = _section(group, "weights"), module["weight_scale"]
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    blocks = {
        "tensor": [None, None],
        "channel": [None],
        "group": [weights.get("group_size")],
        "tensor_group": [weights.get("group_size")],
        "block": weights.get("block_structure"),
    }
    if not isinstance(strategy, str) or strategy not in blocks:
        raise UnknownSchemeError(f"devaddr does not know the strategy {strategy!r} of compressed-tensors")
    block, is_reordered = _sizes(blocks[strategy]), weights.get("actorder") in (True, "group", "dynamic")
    zero_points = None if _is_symmetric(group) else module["weight_zero_point"]
    groups = module.get("weight_g_idx", required=is_reordered and strategy == "group")
    module.drop("weight_zero_point")  # older versions save zeros for a symmetric weight
    match format:
        case "float-quantized" | "int-quantized" | "naive-quantized" | "mxfp8-quantized":
            module.drop("weight_shape")
            return _grouped(groups, module["weight"], block, scales, zero_points)
        case "mxfp4-pack-quantized":
            return _scaled(_in_pairs(module["weight_packed"]), block, scales)
        case "nvfp4-pack-quantized":
            values, divisor = _in_pairs(module["weight_packed"]), module["weight_global_scale"]
            return _scaled(values, block, scales, tensor_divisor=divisor)
        case "pack-quantized":  # each integer is stored with half of its range added
            dtype, count = _unsigned(weights.get("num_bits"))
            packed, shape = module["weight_packed"], tuple(integers(module["weight_shape"]).ravel().tolist())
            if len(shape) != 2 or min(shape) < 0:
                raise FileFormatError(f"weight_shape holds {shape}, expected the sizes of a matrix")
            _check_shape("weight_packed", packed, (shape[0], -(-shape[1] // count)))
            values = _viewed(packed, shape, dtype, f"n (k1 v:{count}) -> n k1 v" if shape[1] % count else "")
            if zero_points:
                zero_points = _viewed(zero_points, scales.layout.shape, dtype, f"(n1 v:{count}) g -> n1 g v")
            else:
                half = np.full(256, 0x88 if dtype.bits == 4 else 0x80, np.uint8)
                zero_points = translated(scales, half, device_layout(scales.layout.shape, dtype, PLAIN))
            return _grouped(groups, values, block, scales, zero_points)
    raise UnknownSchemeError(f"devaddr does not know the format {format!r} of compressed-tensors")


def _gptq(config: Config, module: Module) -> Stored | Scaled:
    format = config.get("checkpoint_format") or config.get("format") or "gptq"
    if format not in ("gptq", "gptq_v2") or config.get("is_marlin_format") or config.get("dynamic"):
        raise UnknownSchemeError("devaddr knows only GPTQ's formats 'gptq' and 'gptq_v2', the same for every module")
    (dtype, count), packed, scales = _unsigned(config.get("bits")), module["qweight"], _by_output(module["scales"])
    words, outputs = _matrix("qweight", packed)
    values = _viewed(packed, (outputs, words * count), dtype, f"n (k1 v:{count}) -> k1 n v")
    zero_points = _viewed(module["qzeros"], scales.layout.shape, dtype, f"(n1 v:{count}) g -> g n1 v")
    if format == "gptq":  # it stores each zero point less 1
        byte = np.arange(256)
        table = (byte + 1 & 0x0F) | (byte + 0x10 & 0xF0) if dtype.bits == 4 else byte + 1
        zero_points = translated(zero_points, table.astype(np.uint8), zero_points.layout)
    is_reordered = config.get("desc_act") and not config.get("static_groups") and scales.layout.shape[1] > 1
    groups = module.get("g_idx", required=bool(is_reordered))
    return _grouped(groups, values, _sizes([config.get("group_size")]), scales, zero_points)


def _awq(config: Config, module: Module) -> Scaled:
    if str(config.get("version", "gemm")).lower() != "gemm" or config.get("bits") != 4:
        raise UnknownSchemeError("devaddr knows only AWQ's version 'gemm', with 4 bits")
    dtype, packed, scales = dtypes.resolve("uint4"), module["qweight"], _by_output(module["scales"])
    (inputs, words), pattern = _matrix("qweight", packed), "(n1 a:4 b:2) k -> k n1 b a"
    values = _viewed(packed, (8 * words, inputs), dtype, pattern)
    zero_points = _viewed(module["qzeros"], scales.layout.shape, dtype, pattern)
    return _scaled(values, _sizes([config.get("group_size")]), scales, zero_points)


_MODULE = r"(|.*\.)"
_METHODS: dict[str, tuple[str, str, Callable[[Config, Module], Stored | Scaled]]] = {
    # The name of the scales, whose first group is the prefix of all parts; the name of the weight; and its reader.
    "fp8": (r"(.*(?=_scale_inv$)|.*weight)_scale(_inv)?", r"\1", _fp8),
    "fbgemm_fp8": (r"(.*weight)_scale", r"\1", _fp8),
    "compressed-tensors": (_MODULE + "weight_scale", r"\1weight", _compressed_tensors),
    "modelopt": (_MODULE + "weight_scale", r"\1weight", _modelopt),
    "mxfp4": (r"((.*)[._])scales", r"\2", _mxfp4),
    "gptq": (_MODULE + "scales", r"\1weight", _gptq),
    "awq": (_MODULE + "scales", r"\1weight", _awq),
}


def _scaled(
    values: Stored, block: Block, scales: Stored, zero_points: Stored | None = None, **factor: Stored
) -> Scaled:
    """With the rule that is usual for such parts, in case the weight is written."""
    if scales.layout.dtype is BYTE and values.layout.dtype.is_float:  # the bits of the scheme's own type of scale
        scales = _viewed(scales, scales.layout.shape, _E4M3 if factor else _E8M0)
    if block[-1] is None and scales.layout.shape == values.layout.shape[:-1]:  # with no axis for its one block
        scales = _viewed(scales, (*scales.layout.shape, 1), scales.layout.dtype)
    rule: Rule = "floor" if scales.layout.dtype is _E8M0 else "absmax"
    if factor or zero_points:
        rule = "nvfp4" if factor else "minmax"
    scaling = Scaling(block, scales.layout.dtype, rule, format=scales.layout.format)
    return Scaled(scaling, Parts(values, scales, zero_points, **factor)).checked()


def _grouped(
    groups: Stored | None, values: Stored, block: Block, scales: Stored, zero_points: Stored | None
) -> Stored | Scaled:
    """`groups` gives the group of each input. If they are out of order, no blocks describe the weight."""
    scaled = _scaled(values, block, scales, zero_points)
    if not groups:
        return scaled
    inputs, index = values.layout.shape[-1], integers(groups)
    _check_shape("the index of groups", groups, (inputs,))
    if (index == -1).all() or np.array_equal(index, np.arange(inputs) // (block[-1] or inputs)):
        return scaled
    if len(block) > 1 or index.min() < 0 or index.max() >= scales.layout.shape[-1]:
        raise FileFormatError(f"the index of groups goes from {index.min()} to {index.max()}, past its scales")
    return gathered(scaled.parts, index)


def _viewed(stored: Stored, shape: Index, dtype: DType, pattern: str = "") -> Stored:
    """The same bytes as another tensor."""
    format = from_record({"name": "Packed", "pattern": pattern, "inferred": True}) if pattern else PLAIN
    own, layout = stored.layout, device_layout(shape, dtype, format)
    if own.nbytes != layout.nbytes or own.logical_strides != own.plain.logical_strides:
        raise FileFormatError(f"{own.dtype} {own.shape} in {own.format} cannot hold {dtype} {shape}")
    return Stored(layout, stored.region)


def _in_pairs(stored: Stored) -> Stored:
    shape = stored.layout.shape
    return stored if stored.layout.dtype is _E2M1 or not shape else _viewed(stored, (*shape[:-1], 2 * shape[-1]), _E2M1)


def _by_output(scales: Stored) -> Stored:
    groups, outputs = _matrix("scales", scales)
    return _viewed(scales, (outputs, groups), scales.layout.dtype, "n g -> g n")


def _unsigned(bits: object) -> tuple[DType, int]:
    """The dtype, and how many of it an int32 holds."""
    if bits not in (4, 8):
        raise UnknownSchemeError(f"devaddr reads packed integers of 4 and 8 bits, not of {bits!r}")
    dtype = dtypes.resolve("uint4" if bits == 4 else "uint8")
    return dtype, 32 // dtype.bits


def _sizes(block: Any) -> Block:
    """-1 is a whole axis."""
    sizes = re.findall("[0-9]+", block) if isinstance(block, str) else block  # as in "128x128"
    try:
        if sizes:
            return tuple(None if size in (None, -1) else int(size) for size in sizes)
    except (TypeError, ValueError, OverflowError):
        pass
    raise FileFormatError(f"its config gives {block!r} as the size of a block")


def _section(config: object, key: str) -> Config:
    section = config.get(key) if isinstance(config, dict) else None
    return section if isinstance(section, dict) else {}


def _matrix(what: str, stored: Stored) -> Index:
    if len(stored.layout.shape) != 2:
        raise FileFormatError(f"{what} has shape {stored.layout.shape}, expected a matrix")
    return stored.layout.shape


def _check_shape(what: str, stored: Stored, shape: Index) -> None:
    if stored.layout.shape != shape:
        raise FileFormatError(f"{what} has shape {stored.layout.shape}, expected {shape}")
