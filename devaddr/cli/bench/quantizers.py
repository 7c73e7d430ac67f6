"""torchao's way to quantize a bfloat16 matrix under each scheme, and to read it back."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from devaddr.cli.bench import peers
from devaddr.cli.bench.measure import Options
from devaddr.dtypes import Array

_Function: TypeAlias = Callable[..., Any]


class Quantizer(NamedTuple):
    quantize: _Function  # from a tensor to its parts
    dequantize: _Function  # from those


def modes(options: Options) -> dict[str, Callable[[_Function], _Function]]:
    """The ways to run a function of torchao, if it is installed. A quick run has no time to compile."""
    if not importlib.util.find_spec("torchao"):
        return {}
    import torch

    def compiled(function: _Function) -> _Function:
        torch.compiler.reset()  # schemes share code, which would be compiled for any size the second time
        result: _Function = torch.compile(function, dynamic=False)
        return result

    logging.getLogger("torch._inductor.scheduler").disabled = True  # it logs pages for what it cannot compile
    torch.set_num_threads(options.threads)
    return {"torchao": lambda function: function} | ({} if options.quick else {"torchao compiled": compiled})


def tensor(array: Array) -> Any:
    import torch

    return peers.torch_library(torch.from_numpy).share(array)


def float8(block: tuple[int, ...]) -> Quantizer:
    import torch
    from torchao.quantization import Float8Tensor, PerRow, PerTensor
    from torchao.quantization.granularity import PerBlock

    granularity = PerRow() if block[0] == 1 else PerBlock(block) if block == (128, 128) else PerTensor()
    return Quantizer(
        lambda x: (Float8Tensor.from_hp(x, granularity=granularity),), lambda scaled: scaled.dequantize(torch.bfloat16)
    )


def integer(bits: int, has_zero_points: bool, block: tuple[int, ...]) -> Quantizer:
    """Values of 4 bits take a byte each."""
    import torch
    from torchao.quantization import MappingType, choose_qparams_affine, dequantize_affine, quantize_affine

    mapping = MappingType.ASYMMETRIC if has_zero_points else MappingType.SYMMETRIC
    stored = torch.int8, -(1 << bits - 1), (1 << bits - 1) - 1

    def quantize(x: Any) -> tuple[Any, ...]:
        scales, zero_points = choose_qparams_affine(x, mapping, block, *stored)
        return quantize_affine(x, block, scales, zero_points, *stored), scales, zero_points

    return Quantizer(
        quantize, lambda values, *parts: dequantize_affine(values, block, *parts, *stored, output_dtype=torch.bfloat16)
    )


def mx(dtype: str, block: tuple[int, ...]) -> Quantizer:
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    element = getattr(torch, dtype)

    def quantize(x: Any) -> tuple[Any, ...]:
        scales, values = to_mx(x, element, block[1])
        return values, scales.view(torch.uint8)  # the compiler has no E8M0 on the CPU

    return Quantizer(quantize, lambda values, scales: to_dtype(values, scales, element, block[1], torch.bfloat16))


def nvfp4(block: tuple[int, ...]) -> Quantizer:
    import torch
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    return Quantizer(
        lambda x: (NVFP4Tensor.to_nvfp4(x, block[1], per_tensor_amax_to_scale(x.abs().max())),),
        lambda scaled: scaled.dequantize(torch.bfloat16),
    )
