"""Convert the tensors of a file or a run to other formats and dtypes, or quantize them."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from devaddr import dtypes
from devaddr.cli import model_folder, sources
from devaddr.cli.arguments import SCHEMES, choose, parse_format, parse_scheme, parse_size, rule_of, selects, typed
from devaddr.cli.output import complain, print_csv, print_json, printable, progress
from devaddr.cli.rewriting import FRAMINGS, Rewriter, Tensors, merged_metadata
from devaddr.debug.opening import NOT_THE_MODEL
from devaddr.debug.runs import Run
from devaddr.dtypes import STRING, Overflow
from devaddr.errors import ArgumentError, FileFormatError, naming, some
from devaddr.files import checkpoints, quantized
from devaddr.files.checkpoints import MODEL
from devaddr.files.found import Found
from devaddr.files.safetensors import Planned
from devaddr.files.shards import DEFAULT_SHARD
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.record import ScaledLayout
from devaddr.transfer import overflow
from devaddr.transfer.entries import opened
from devaddr.transfer.scaled.parts import layout_for


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "WHICH is a tensor's name, a glob of names, or a rank such as 4d. Options with it repeat, and the last "
        "match wins: --dtype fp16 --format 4d=FRACTAL_Z --format fc.weight=FRACTAL_NZ"
    )
    add = parser.add_argument
    add("input", help=sources.KINDS)
    add("output", help="a name that ends in .safetensors or .npy, which may be the input, or in / for a directory")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--format", type=rule_of(parse_format), metavar="[WHICH=]FORMAT", help="default: logical order", **repeated)
    add("--dtype", type=rule_of(dtypes.resolve), metavar="[WHICH=]DTYPE", help="default: unchanged", **repeated)
    add("--quantize", type=rule_of(parse_scheme), metavar="[WHICH=]SCHEME", help=", ".join(SCHEMES), **repeated)
    add("--max-shard-size", type=typed(parse_size), metavar="SIZE", help="write safetensors shards, such as of 2GB")
    add("--only", metavar="WHICH", help="leave the other tensors out", **repeated)
    add("--overflow", choices=get_args(Overflow), default="warn", help="for values that do not fit (default: warn)")
    sources.configure(parser, "--from-")


def run(args: argparse.Namespace) -> int:
    from_folder = os.path.isdir(args.input)
    source = sources.opened(args.input, args, raw=not (args.dtype or args.quantize))
    found = {
        name: replace(item.source, place=item.place)
        for name, item in source.labelled().items()
        if isinstance(item.source, Found)
    }
    if from_folder:
        found = _of_the_model(found, args.input, source.notes)
    if not found and (source.errors or source.items or from_folder):
        raise FileFormatError(next(iter(source.errors), f"{args.input} holds the values of no tensor"))
    if args.dtype or args.quantize:
        found |= _unscaled_in_run(found)
    tensors = _targets(found, source.lone, args)
    with progress(sum(nbytes for _, nbytes in tensors.values())) as bar:
        rewriter = Rewriter(found, args.overflow, bar.update)
        _write(rewriter, found, tensors, merged_metadata(found.values(), source.lone), args)
    _report(args, tensors, rewriter.overflowed)
    for warning in _warnings(source, found, tensors, args):
        complain("warning", warning)
    for error in source.errors:
        complain("error", error)
    return 2 if source.errors else 0


def _warnings(source: Run, found: Mapping[str, Found], tensors: Tensors, args: argparse.Namespace) -> Iterator[str]:
    for warning in dict.fromkeys(found[name].warning for name in tensors if found[name].warning):
        yield f"{warning}, so they keep their dtypes and are not scaled"
    yield from (f"tensor {name!r} {found[name].note}" for name in tensors if found[name].note)
    kept = [name for name, (layout, _) in tensors.items() if isinstance(layout, ScaledLayout) and found[name].scaled]
    if kept and (args.dtype or args.quantize):
        yield f"no --dtype applies to the real values of {some(kept)}; only devaddr reads tensors that stay scaled"
    parts = quantized.unscaled({name: each.layout for name, each in found.items()}) & tensors.keys()
    if separated := parts - quantized.unscaled({name: found[name].layout for name in tensors}):
        yield f"--only leaves out the other parts of {some(sorted(separated))}; --dtype writes a weight's real values"
    yield from (note for note in source.notes if note.startswith(NOT_THE_MODEL))
    if (left_out := sum(not isinstance(item.source, Found) for item in source.items)) and not args.only:
        yield f"left out {left_out} tensors of which the run has only statistics"


def _unscaled_in_run(found: Mapping[str, Found]) -> dict[str, Found]:
    """A run may have been made of a quantized checkpoint's raw tensors."""
    names = quantized.unscaled({name: each.layout for name, each in found.items() if not each.in_checkpoint})
    warning = quantized.unscaled_warning(names, "no config.json describes them")
    return {name: replace(found[name], role="unscaled", warning=warning) for name in names}


def _of_the_model(found: dict[str, Found], folder: str, notes: list[str]) -> dict[str, Found]:
    """Without the tensors in a model's subfolders, such as a trainer's earlier checkpoints."""
    own = {os.path.realpath(os.path.join(folder, name)) for name in checkpoints.model_files(os.listdir(folder))}
    if not own or checkpoints.indexes_in(folder):
        return found
    others = sorted(path for path in {each.path for each in found.values()} if os.path.realpath(path) not in own)
    if others:
        notes.append(f"{NOT_THE_MODEL}: {some([os.path.relpath(path, folder) for path in others])}")
    return {name: each for name, each in found.items() if each.path not in others}


def _write(
    rewriter: Rewriter, found: Mapping[str, Found], tensors: Tensors, metadata: dict[str, str], args: argparse.Namespace
) -> None:
    """A directory becomes a model's folder if anything is quantized or sharded, and else a run."""
    suffix, max_bytes = Path(args.output).suffix.lower(), args.max_shard_size
    is_model = any(map(_is_of_quantized_model, found.values())) or args.quantize or max_bytes
    if not (args.output.endswith(os.sep) or os.path.isdir(args.output) or (is_model and suffix not in FRAMINGS)):
        if suffix not in FRAMINGS or (max_bytes and suffix == ".npy"):
            raise ArgumentError(f"{args.output}: the output's name must end in {', '.join(FRAMINGS)} or {os.sep}")
        rewriter.to_file(args.output, tensors, metadata, max_bytes)
        return
    from_folder = os.path.isdir(args.input)
    if from_folder and Path(args.output).resolve().is_relative_to(Path(args.input).resolve()):
        raise ArgumentError(f"{args.output} is within {args.input}, which would then hold each tensor twice")
    if not is_model:
        rewriter.to_run(args.output, tensors)
        return
    os.makedirs(args.output, exist_ok=True)
    rewriter.to_file(os.path.join(args.output, MODEL), tensors, metadata, max_bytes or DEFAULT_SHARD)
    if from_folder and all(each.in_checkpoint for each in found.values()):
        dtype = next((rule.value for rule in reversed(args.dtype) if rule.selector is None), None)
        is_joined = any(each.is_quantized for each in found.values())
        is_raw = not is_joined or any(each.role == "unscaled" for each in found.values())
        model_folder.copy_other_files(args.input, args.output, dtype, is_still_quantized=is_raw)


def _is_of_quantized_model(found: Found) -> bool:
    return found.in_checkpoint and bool(found.is_quantized or found.role)


def _report(args: argparse.Namespace, tensors: Tensors, overflowed: list[str]) -> None:
    if overflowed:
        complain("warning", f"{overflow.in_tensors(overflowed)}; see --overflow")
    rows = [{"name": name, **_describe(*tensor)} for name, tensor in tensors.items()]
    if args.json:
        print_json({"output": args.output, "tensors": rows, "overflowed": overflowed})
    elif args.csv:
        print_csv(rows)
    else:
        what = "{dtype} {shape} in {format}".format(**rows[0]) if len(rows) == 1 else f"{len(rows)} tensors"
        print(printable(f"{args.output}: {what}, {sum(nbytes for _, nbytes in tensors.values())} bytes"))


def _targets(found: Mapping[str, Found], lone: bool, args: argparse.Namespace) -> Tensors:
    """What each tensor is to become. Every choice is checked before any data is read."""
    layouts = {name: each.layout for name, each in found.items()}
    for selector in (*args.only, *(rule.selector for rule in (*args.format, *args.dtype, *args.quantize))):
        if selector is not None and not any(selects(selector, name, of.shape) for name, of in layouts.items()):
            raise ArgumentError(f"{selector!r} selects none of the {len(layouts)} tensors of {args.input}")
    tensors = {}
    for name, old in layouts.items():
        if args.only and not any(selects(selector, name, old.shape) for selector in args.only):
            continue
        with naming("tensor", name):
            tensors[name] = _target(name, found[name], lone, args)
    # Scales for activations are of no use once no weight is quantized.
    stays_scaled = any(isinstance(layout, ScaledLayout) for layout, _ in tensors.values())
    if any(each.is_quantized for each in found.values()) and not stays_scaled:
        return {name: tensor for name, tensor in tensors.items() if found[name].role != "for activations"}
    return tensors


def _target(name: str, found: Found, lone: bool, args: argparse.Namespace) -> Planned:
    shape, own = found.layout.shape, found.layout.dtype
    # An option with no WHICH passes over a checkpoint's counters and indices, and `--quantize` over its vectors too.
    dtype = None if found.role else choose(args.dtype, name, shape, None, own.kind == "float" or lone)
    is_weight = own.kind == "float" and not found.role
    scheme = choose(args.quantize, name, shape, None, len(shape) > 1 or lone) if is_weight else None
    if found.is_quantized and dtype and not dtype.is_float and not scheme:
        raise ArgumentError(f"its real values would be truncated to {dtype}; --quantize stores integers with scales")
    dtypes.check_cast(own, dtype or own)
    format = found.layout.format if own is STRING else choose(args.format, name, shape, PLAIN)
    if found.blocked and (format != PLAIN or scheme):
        raise ArgumentError(f"it cannot become {scheme.name if scheme else format}: it {found.note}")
    if not found.entry.layout.dense:
        raise ArgumentError("it was saved as a view with gaps or repeats; save a contiguous copy")
    stored = scheme.dtype if scheme else dtype or (found.scaled[1].values if found.scaled else found).layout.dtype
    layout = device_layout(shape, stored, format)
    if not (scheme or found.scaled):
        return Planned.of(layout, found.entry.nbytes)
    with opened(found) as source:
        return Planned.of(layout_for(source, layout, scheme and scheme.scaling, keeps_scaling=not dtype))


def _describe(layout: Layout | ScaledLayout, nbytes: int) -> dict[str, Any]:
    values = layout.parts.values if isinstance(layout, ScaledLayout) else layout
    return {
        "shape": values.shape,
        "dtype": values.dtype.name,
        "format": str(values.format),
        "device_shape": values.stored_shape,
        "nbytes": nbytes,
        "scaling": str(layout.scaling) if isinstance(layout, ScaledLayout) else None,
    }
