"""Record real models, correct and with planted bugs, and count the false alarms and the misses of `debug.diff`.

Needs `pip install torch transformers scikit-image`, and downloads the models once. It fails if a correct run does
that is not in BROKEN_BY_PRECISION, if a bug is not named at its layer in float32, or if fewer than nine in ten are
in bfloat16.
"""

import argparse
import re
import sys
from collections import Counter

import torch
import transformers
from models import HELD_OUT, TUNED, bugs

from devaddr import debug

MODELS = TUNED | HELD_OUT
DTYPES = ("float32", "bfloat16", "float16")
BLOCKS = re.compile(r"\.\d+$|\(model\)")
# The code is correct, but the values are not. These still count as false alarms.
BROKEN_BY_PRECISION = {
    ("flan-t5", "float16", "correct, autocast"),  # a layer overflows to infinity
    ("wav2vec2", "bfloat16", "correct, with gradients"),  # a query's gradient has more error than value
    ("wav2vec2", "float16", "correct, with gradients"),
}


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
    return name is not None and name.startswith(layer) and name[len(layer) : len(layer) + 1] in ".:#["


def calibrate(name, dtypes, quick):
    """For each run: its dtype, what it is, whether that is a bug, and whether the verdict was right."""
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
        return dtype, what, bool(layer), right

    for dtype in dtypes:
        exact = dtype == "float32"  # against itself it would show nothing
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--quick", action="store_true", help="one correct run, and one bug of each kind")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtypes = args.dtype or DTYPES
    runs = [(name, *run) for name in args.models for run in calibrate(name, dtypes, args.quick)]
    counts = Counter((name in HELD_OUT, dtype, buggy, right) for name, dtype, _, buggy, right in runs)

    def share(groups, dtype, buggy):
        """How many verdicts were wrong, of how many."""
        wrong, right = (sum(counts[group, dtype, buggy, right] for group in groups) for right in (False, True))
        return wrong, wrong + right

    for held_out in sorted({key[0] for key in counts}):
        for dtype in dtypes:
            figures = *share([held_out], dtype, False), *share([held_out], dtype, True)
            group = "held out" if held_out else "tuned on"
            print(group, dtype, "false alarms: {} of {}; misses: {} of {}".format(*figures))
    alarms = {(name, dtype, what) for name, dtype, what, buggy, right in runs if not buggy and not right}
    missed, planted = share([False, True], "bfloat16", True)
    return bool(alarms - BROKEN_BY_PRECISION) or share([False, True], "float32", True)[0] > 0 or missed > planted / 10


if __name__ == "__main__":
    sys.exit(int(main()))
