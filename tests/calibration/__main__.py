"""Record real models, correct and with planted bugs, and count the false alarms and the misses of `debug.diff`.

Needs `pip install torch transformers scikit-image`, and downloads the models once. It fails if a correct run does
that is not in KNOWN_FALSE_ALARMS, if a bug is not named at its layer in float32, or if fewer than nine in ten are
in bfloat16. The models in UNSTABLE are only reported.
"""

import argparse
import re
import sys
from typing import NamedTuple

import torch
import transformers
from models import HELD_OUT, TUNED, UNSTABLE, bugs

from devaddr import debug

MODELS = TUNED | HELD_OUT | UNSTABLE
DTYPES = ("float32", "bfloat16", "float16")
BLOCKS = re.compile(r"\.\d+$|\(model\)")
# The code is correct, but its precision spoils the values. These count in the rates, and do not fail the script.
KNOWN_FALSE_ALARMS = {
    ("wav2vec2", "float32", "correct, other kernels"),  # a sum cancels, and 21 values miss the default tolerance
    ("flan-t5", "float16", "correct, autocast"),  # a layer overflows to infinity
    ("wav2vec2", "bfloat16", "correct, with gradients"),  # a query's gradient has more error than value
    ("wav2vec2", "float16", "correct, with gradients"),
}


class Outcome(NamedTuple):
    model: str
    dtype: str
    what: str
    buggy: bool
    right: bool  # a correct run passed, or a bug was named at its layer
    jump_right: bool  # the largest jump is at the bug's layer
    values_differ: bool  # some value misses the default tolerances


def record(spec, model, inputs, backward=False, names=None):
    inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    with debug.Recorder(names=names) as recorder, torch.set_grad_enabled(backward):
        recorder.watch(model, backward=backward)
        output = model(**inputs, **dict(spec.options)).last_hidden_state.float()
        if backward:
            direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            (256 * (output * direction).mean()).backward()  # scaled, as float16 training does
            model.zero_grad()
    return recorder


def is_at(name, layer):
    """Whether the tensor belongs to that module, or to one inside it."""
    return name is not None and name.startswith(layer) and name[len(layer) : len(layer) + 1] in ".:#["


def calibrate(name, dtypes, quick):
    """Yield the `Outcome` of each run of one model."""
    spec = MODELS[name]
    first, second = (spec.inputs(spec.repository, seed) for seed in (0, 1))
    wide = spec.load(torch.float32)
    forward, backward = record(spec, wide, first), record(spec, wide, first, True)
    other = None if quick else record(spec, wide, second)

    def verdict(dtype, what, layer, run, reference):
        result = debug.diff(run, reference)
        found = result.first_divergence
        right = is_at(found, layer) if layer else found is None and not result.errors and bool(result.tensors)
        judged = [diff for diff in result.tensors.values() if diff.noise_band]
        largest = f"largest error {max((diff.judged_l2 for diff in judged), default=0):.2g}"
        outcome = f"named {found}" if found else f"passed, {largest}"
        print(f"{'ok' if right else 'WRONG':5} {name:10} {dtype:8} {what} {layer}: {outcome}", flush=True)
        values_differ = any(diff.mismatches for diff in result.tensors.values())
        return Outcome(name, dtype, what, bool(layer), right, is_at(result.largest_jump, layer), values_differ)

    for dtype in dtypes:
        exact = dtype == "float32"  # so its reference is float64
        model = wide if exact else spec.load(getattr(torch, dtype))
        reference = record(spec, spec.load(torch.float64), first, True) if exact else backward
        yield verdict(dtype, "correct, with gradients", "", record(spec, model, first, True), reference)
        if not quick:
            yield verdict(dtype, "correct, blocks only", "", record(spec, model, first, names=BLOCKS), reference)
            fused = spec.load(getattr(torch, dtype), attention=None)
            if "pixel_values" in first:
                fused.to(memory_format=torch.channels_last)
            yield verdict(dtype, "correct, other kernels", "", record(spec, fused, second), other)
        if not quick and not exact:
            with torch.autocast("cpu", getattr(torch, dtype)):
                run = record(spec, wide, second)
            yield verdict(dtype, "correct, autocast", "", run, other)
        for kind, layer, plant in bugs(spec, model, quick):
            with plant():
                run = record(spec, model, first, kind == "wrong_backward")
            yield verdict(dtype, kind, layer, run, backward if kind == "wrong_backward" else forward)


def print_rates(outcomes, dtypes):
    for group, models in (("tuned on", TUNED), ("held out", HELD_OUT), ("unstable", UNSTABLE)):
        for dtype in dtypes:
            if not (ours := [each for each in outcomes if each.model in models and each.dtype == dtype]):
                continue
            correct, buggy = ([each for each in ours if each.buggy == buggy] for buggy in (False, True))
            missed = [each for each in buggy if not each.right]
            print(
                f"{group}, {dtype}: {sum(not each.right for each in correct)} false alarms in {len(correct)} runs "
                f"({sum(each.values_differ for each in correct)} value by value); "
                f"{len(missed)} misses in {len(buggy)} bugs "
                f"(the largest jump is at {sum(each.jump_right for each in missed)} of them)"
            )


def meets_targets(outcomes):
    def miss_rate(dtype):
        buggy = [each for each in outcomes if each.buggy and each.dtype == dtype]
        return sum(not each.right for each in buggy) / max(len(buggy), 1)

    alarms = {(each.model, each.dtype, each.what) for each in outcomes if not each.buggy and not each.right}
    return alarms <= KNOWN_FALSE_ALARMS and miss_rate("float32") == 0 and miss_rate("bfloat16") <= 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--quick", action="store_true", help="one correct run, and one bug of each kind")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtypes = args.dtype or DTYPES
    outcomes = [outcome for name in args.models for outcome in calibrate(name, dtypes, args.quick)]
    print_rates(outcomes, dtypes)
    return 0 if meets_targets([each for each in outcomes if each.model not in UNSTABLE]) else 1


if __name__ == "__main__":
    sys.exit(main())
