"""The verdict on runs: noise passes, and a jump is named."""

import ml_dtypes
import numpy as np
import pytest

from devaddr import debug

BF16 = ml_dtypes.bfloat16
RANDOM = np.random.default_rng(0)
GOOD = {f"layer{number}": RANDOM.standard_normal((2, 24, 256)).astype(np.float32) for number in range(12)}
NOISE = RANDOM.standard_normal((2, 24, 256)).astype(np.float32)


def port(dtype=BF16, last=0.07, good=GOOD, **faults):
    """Its relative error grows evenly to `last`. A fault is a function of a tensor."""
    errors = np.linspace(0, last, len(good))
    run = {name: x + np.float32(error) * NOISE for (name, x), error in zip(good.items(), errors)}
    return {name: faults.get(name, np.asarray)(x).astype(dtype) for name, x in run.items()}


def setting(where, value):
    def fault(x):
        x = x.copy()
        x[where] = value
        return x

    return fault


def relative_l2(a, b):
    return np.linalg.norm(a.astype(np.float64) - b) / np.linalg.norm(b.astype(np.float64))


@pytest.mark.parametrize(("dtype", "last"), [(BF16, 0.07), (BF16, 0.15), (np.float16, 0.02), (np.float32, 4e-5)])
def test_noise_that_grows_passes_although_values_differ(dtype, last):
    run = port(dtype, last)
    result = debug.diff(run, GOOD)
    final = result.tensors["layer11"]
    assert result and final.mismatches and not final.diagnosis
    assert final.judged_l2 == pytest.approx(relative_l2(run["layer11"], GOOD["layer11"]), 1e-3)
    assert final.judged_l2 < final.noise_band and "largest jump" in str(result)
    assert not debug.diff(run["layer11"], GOOD["layer11"])
    explicit = debug.diff(run, GOOD, rtol=final.rtol)
    assert not explicit and explicit.tensors["layer11"].noise_band is None


def test_a_value_or_two_neither_fails_nor_hides_a_later_bug():
    def stray(x):
        x[0, 3, 7] += 0.9
        x[1, 9, 100] -= 0.7
        return x

    assert debug.diff(port(layer2=stray), GOOD)
    result = debug.diff(port(layer2=stray, layer9=lambda x: x[..., ::-1]), GOOD)
    assert result.first_divergence == result.largest_jump == "layer9"


@pytest.mark.parametrize("layer", ["layer0", "layer5", "layer11"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + np.float32(0.19) * NOISE[::-1],
        setting(np.s_[..., 77], 0),
        setting(np.s_[:, 23], 0),
        setting((1, 2, 3), np.nan),
        setting((1, 2, 3), np.inf),
        setting((1, 2, 3), 9),
        setting((1, 2, 3), -1e9),
        lambda x: x[:, :-1],
    ],
    ids=["jump", "channel", "token", "nan", "inf", "value", "masked", "shape"],
)
def test_a_fault_is_named_at_any_depth(layer, fault):
    result = debug.diff(port(**{layer: fault}), GOOD)
    assert [name for name, diff in result.tensors.items() if not diff] == [layer]


@pytest.mark.parametrize(
    "fault",
    [lambda x: x + np.float32(1e-4) * NOISE, lambda x: x * np.float32(1.0001), lambda x: x + (x == x[1, 2, 3]) * 5e-4],
)
def test_float32_stays_sharp(fault):
    assert debug.diff(port(np.float32, 2e-6, layer9=fault), GOOD).first_divergence == "layer9"


def test_a_factor_is_not_noise():
    result = debug.diff(port(last=0, layer4=lambda x: 1.02 * x), GOOD)
    assert result.first_divergence == "layer4" and "1.0" in result.tensors["layer4"].diagnosis[0]


def test_error_cannot_creep_up_without_bound():
    result = debug.diff(port(last=0.55), GOOD)
    assert result.first_divergence == "layer5"  # the first past 0.24


def test_a_mask_does_not_drown_the_other_values():
    def masked(lowest, keep=12):
        return setting(np.s_[:, keep:], lowest)

    good = GOOD | {"layer3": masked(np.finfo(np.float32).min)(GOOD["layer3"])}
    assert debug.diff(port(np.float16, 0.01, layer3=masked(-65504)), good)
    good = GOOD | {"layer3": masked(-1e9)(GOOD["layer3"])}
    assert debug.diff(port(layer3=masked(-1e9)), good)
    for fault in (masked(-1e9, 13), masked(-1e9, 11), lambda x: masked(-1e9)(-x)):
        assert debug.diff(port(layer3=fault), good).first_divergence == "layer3"


def test_a_massive_token_does_not_drown_the_others():
    good = GOOD | {"layer6": setting((0, 0, 5), 5000)(GOOD["layer6"])}
    assert debug.diff(port(good=good), good)
    wrong = port(good=good, layer6=lambda x: np.where(x > 1000, x, -x))
    assert debug.diff(wrong, good).first_divergence == "layer6"


def test_a_wide_tensor_inherits_only_noise_that_was_seen():
    logits = {"logits": GOOD["layer0"]}
    noisy = {"logits": GOOD["layer0"] + np.float32(0.05) * NOISE}
    assert debug.diff(port() | noisy, GOOD | logits)
    assert debug.diff(port() | noisy, port() | logits).first_divergence == "logits"


def test_attention_weights_may_be_noisy_if_the_output_is_not():
    def attention(output, noise):
        weights = np.exp(GOOD["layer1"] + noise * NOISE)
        return {"attention": (output, (weights / weights.sum(-1, keepdims=True)).astype(output.dtype))}

    output = GOOD["layer0"]
    assert debug.diff(attention(output.astype(BF16), 0.2), attention(output, 0))
    assert debug.diff(attention(output, 8e-5), attention(output, 0))
    assert not debug.diff(attention(output, 3e-4), attention(output, 0))
    gradient = {"value.grad_output": output + np.float32(2e-4) * NOISE}
    for noise in (0, 8e-5):  # gradients are computed from the weights
        run = attention(output + np.float32(1e-6) * NOISE, noise) | gradient
        assert debug.diff(run, attention(output, 0) | {"value.grad_output": output}).passed == bool(noise)
    assert debug.diff(attention(output.astype(BF16), 1), attention(output, 0)).first_divergence == "attention:1"
    assert not debug.diff(attention(-output.astype(BF16), 0.2), attention(output, 0)).tensors["attention:1"]


def test_integers_stay_exact():
    assert debug.diff(port() | {"ids": np.arange(999)}, GOOD | {"ids": np.r_[0:998, 999]}).first_divergence == "ids"


def test_gradients_may_cross_a_kink_or_cancel():
    gradient = GOOD["layer0"]
    good = GOOD | {"relu.grad_input": gradient, "key.bias.grad": 1e-7 * NOISE[0, 0]}
    flipped = {"relu.grad_input": np.where(NOISE > 1.3, 0, gradient).astype(BF16)}
    cancelled = {"key.bias.grad": (0.01 * NOISE[0, 1]).astype(BF16)}
    assert debug.diff(port(last=0.03) | flipped | cancelled, good)
    for name, wrong in (("relu.grad_input", 0 * gradient), ("key.bias.grad", 9 * NOISE[0, 1])):
        assert (
            debug.diff(port(last=0.03) | flipped | cancelled | {name: wrong.astype(BF16)}, good).first_divergence
            == name
        )
    assert debug.diff(good | {"relu.grad_input": setting((0, 1, 2), 0)(gradient)}, good)
    assert not debug.diff(good | {"relu.grad_input": np.float32(1.001) * gradient}, good)


def test_float32_gradients_get_room_only_once_a_kink_was_crossed():
    gradient = GOOD["layer0"]
    good = GOOD | {"relu.grad_input": gradient, "fc.grad_input": gradient}
    run = good | port(np.float32, 1e-6)
    spread = {"fc.grad_input": gradient + np.float32(5e-4) * NOISE}
    assert debug.diff(run | spread, good).first_divergence == "fc.grad_input"
    assert debug.diff(run | spread | {"relu.grad_input": setting((0, 1, 2), 0)(gradient)}, good)
    stray = {"relu.grad_input": setting((0, 1, 2), 0.5)(gradient)}
    assert debug.diff(run | stray, good).first_divergence == "relu.grad_input"


def test_a_flipped_entry_of_a_mask_fails_however_wide_the_band():
    mask = np.tril(np.ones((64, 64), np.float32))
    result = debug.diff(port(last=0.15) | {"mask": setting((3, 4), 1)(mask).astype(BF16)}, GOOD | {"mask": mask})
    assert result.first_divergence == "mask"


def record(directory, *steps, **options):
    with debug.Recorder(directory, **options) as recorder:
        for step in steps:
            for name, x in step.items():
                recorder.record(x, name)
            recorder.step()
    return directory


def test_each_step_starts_from_the_end_of_the_last(tmp_path):
    def jump(x):
        return x + np.float32(0.1) * NOISE

    first = port() | {"layer11": GOOD["layer11"].astype(BF16)}
    good = record(tmp_path / "good", GOOD, GOOD)
    assert debug.diff(record(tmp_path / "fed", port(), port(layer0=jump)), good)
    assert debug.diff(record(tmp_path / "bad", first, port(layer0=jump)), good).first_divergence == "layer0 (step 1)"


def test_statistics_follow_the_noise_too(tmp_path):
    drifted = {name: (x * (1 + number / 80)).astype(BF16) for number, (name, x) in enumerate(GOOD.items())}
    good = record(tmp_path / "good", GOOD, stats_only=True)
    assert debug.diff(record(tmp_path / "drifted", drifted, stats_only=True), good)
    wrong = record(tmp_path / "bad", drifted | {"layer7": 2 * drifted["layer7"]}, stats_only=True)
    assert debug.diff(wrong, good).first_divergence == "layer7"


def test_the_weights_of_checkpoints_are_judged_one_by_one(tmp_path):
    from safetensors.numpy import save_file

    save_file(GOOD, tmp_path / "a.safetensors")
    save_file(port(np.float16, 0, layer3=lambda x: x + (x == x[1, 2, 3]) * 0.2), tmp_path / "b.safetensors")
    result = debug.diff(tmp_path / "b.safetensors", tmp_path / "a.safetensors")
    assert result.first_divergence == "layer3" and not result.notes


def test_summaries_are_short_and_plain_text():
    hostile = "w\x1b[2J"
    many = {f"extra{number}": 1.0 for number in range(500)}
    text = str(debug.diff({hostile: -GOOD["layer0"], **many}, {hostile: GOOD["layer0"]}))
    assert "\x1b" not in text and "and 495 more" in text and len(text.splitlines()) < 20 and "ULP" not in text
    assert "1 ULPs" in str(debug.diff(np.float32(1), np.nextafter(np.float32(1), 2)))
    assert "ULP" not in str(debug.diff([1], [2]))
    broken = str(debug.diff({"x": np.full(4, np.nan)}, {"x": np.ones(4)}))
    assert "NaNs or infinities differ" in broken and "ULP" not in broken and "cosine" not in broken
