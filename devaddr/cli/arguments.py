"""Shapes, formats and per-tensor rules, as they are typed on a command line."""

from __future__ import annotations

import argparse
import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from devaddr import dtypes
from devaddr.dtypes import DType
from devaddr.errors import ArgumentError, Error, FormatError, ShapeError
from devaddr.layout.format import Format, as_shape
from devaddr.layout.scaling import Scaling

T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argparse `type` that keeps our messages, which argparse would replace with "invalid value"."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def parse_shape(text: str) -> tuple[int, ...]:
    inside = text.strip().strip("()[]").strip().removesuffix(",")
    sizes = re.split(r"\s*[,xX]\s*|\s+", inside) if inside else []
    if not all(re.fullmatch(r"[0-9]{1,19}", size) for size in sizes):
        raise ShapeError(f"{text!r} is not a shape such as 1,3,224,224 or 1x3x224x224")
    return as_shape(map(int, sizes))


def parse_format(text: str) -> Format:
    """The inverse of `str(format)`: a name, or a name with options such as `FRACTAL_Z(groups=2, c0=8)`."""
    name, opened, rest = text.strip().partition("(")
    if opened and not rest.endswith(")"):
        raise FormatError(f"{text!r} does not end with the ')' of its options")
    options: dict[str, Any] = {}
    for option in re.sub(r"\s*=\s*", "=", rest.removesuffix(")")).replace(",", " ").split():
        key, _, value = option.partition("=")
        if key.lower() not in ("groups", "c0", "axes"):
            raise FormatError(f"{option!r} is not an option of a format: expected groups=, c0= or axes=")
        options[key.lower()] = int(value) if value.isdecimal() else value.strip("'\"")
    return Format(name.strip(), **options)


class Scheme(NamedTuple):
    name: str
    dtype: DType
    scaling: Scaling


_MX = (32,), "float8_e8m0fnu", "floor"
SCHEMES: dict[str, tuple[Any, ...]] = {  # the dtype of the values, and the arguments of `Scaling`
    "fp8": ("float8_e4m3fn", (128, 128)),
    "fp8-row": ("float8_e4m3fn", (None,)),
    "fp8-tensor": ("float8_e4m3fn", (None, None)),
    "int8": ("int8", (None,)),
    "int4": ("int4", (128,), "float16"),
    "uint4": ("uint4", (128,), "float16", "minmax"),
    "mxfp8": ("float8_e4m3fn", *_MX),
    "mxfp4": ("float4_e2m1fn", *_MX),
    "nvfp4": ("float4_e2m1fn", (16,), "float8_e4m3fn", "nvfp4"),
}


def parse_scheme(text: str) -> Scheme | None:
    if (name := text.strip().lower().replace("_", "-")) == "none":
        return None
    if name not in SCHEMES:
        raise ArgumentError(f"{text!r} is not one of {', '.join(SCHEMES)} or none")
    dtype, *scaling = SCHEMES[name]
    return Scheme(name, dtypes.resolve(dtype), Scaling(*scaling))


def parse_size(text: str) -> int:
    if not (size := re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(?:([KMGT])(I?))?B?\s*", text.upper())) or not float(size[1]):
        raise ArgumentError(f"{text!r} is not a size such as 500MB or 2GiB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " KMGT".index(size[2] or " "))


def selects(selector: str, name: str, shape: tuple[int, ...]) -> bool:
    """A selector is a name, a glob of names, or a rank such as `4d`."""
    return selector in (name, f"{len(shape)}d") or fnmatch.fnmatchcase(name, selector)


@dataclass(frozen=True)
class Rule(Generic[T]):
    """`[SELECTOR=]VALUE`."""

    selector: str | None
    value: T


def rule_of(parse: Callable[[str], T]) -> Callable[[str], Rule[T]]:
    def parse_rule(text: str) -> Rule[T]:
        match = re.fullmatch(r"(.*)=([^=()]*(?:\(.*\))?)", text)  # options have a "=" too
        return Rule(match[1], parse(match[2])) if match else Rule(None, parse(text))

    return typed(parse_rule)


def choose(rules: Sequence[Rule[T]], name: str, shape: tuple[int, ...], default: T, bare: bool = True) -> T:
    """The value of the last rule that selects this tensor. `bare` is whether a rule without a selector does."""
    for rule in reversed(rules):
        if bare if rule.selector is None else selects(rule.selector, name, shape):
            return rule.value
    return default
