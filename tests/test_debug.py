"""`debug.stats` and `debug.diff`, against NumPy."""

import math

import ml_dtypes
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devaddr
from devaddr import DeviceAddress
from devaddr.debug import diff, stats

X = np.random.default_rng(0).standard_normal((4, 20, 6, 7)).astype(np.float32)
INF, NAN = math.inf, math.nan


def changed(array, where, by=1):
    result = array.copy()
    result[where] += by
    return result


@pytest.mark.parametrize("format", ["DefaultFormat", "NC1HWC0"])
def test_sums_are_wide_and_leave_padding_out(device, format):
    found = stats(DeviceAddress.from_host(np.ones((1, 3, 16, 16), ml_dtypes.bfloat16), format=format, device=device))
    assert (found.count, found.min, found.mean, found.zeros, found.nonzero_padding) == (768, 1, 1, 0, 0)
    assert found.norm == pytest.approx(768**0.5)


def test_statistics_of_special_values():
    found = stats([NAN, INF, -INF, 0, -0.0, 3, -4])
    assert (found.nan, found.inf, found.zeros, found.min, found.max, found.mean, found.norm) == (
        1,
        2,
        2,
        -4,
        3,
        -0.25,
        5,
    )
    assert stats([NAN]).mean is None and stats(np.zeros(0)).max is None
    assert stats([2**63 - 1]).max == 2**63 - 1
    assert stats([3 + 4j]).max == 5
    if np.finfo(np.longdouble).maxexp > 1024:
        for unit in (1e200, 1e-200):
            assert stats([3 * unit, 4 * unit]).norm / unit == pytest.approx(5)
            assert diff([unit, 0], [unit, unit]).cosine == pytest.approx(0.5**0.5)


def test_the_metrics_are_the_usual_ones():
    found = diff([1.0, 2, 3, 5], [1.0, 2, 3, 4])
    figures = found.cosine, found.max_abs, found.max_rel, found.mean_rel, found.rmse, found.relative_l2
    assert figures == pytest.approx((0.993999, 1, 0.25, 0.0625, 0.5, 0.182574), abs=1e-6)
    assert (found.passed, found.mismatches, found.first_index, found.worst_values) == (False, 1, (3,), (5.0, 4.0))


@pytest.mark.parametrize(
    ("dtype", "a", "b", "shown"),
    [
        ("bool", True, False, "A True, B False"),
        ("int4", -3, 2, "A -3, B 2"),
        ("uint64", 2**64 - 1, 1, f"A {2**64 - 1}, B 1"),
        ("bfloat16", -1.5, 2.0, "A -1.5, B 2.0"),
        ("float32", float(np.float32(0.1)), 2.0, "A 0.1, B 2.0"),
        ("float64", 1 / 3, 2.0, f"A {1 / 3}, B 2.0"),
        ("complex64", 1 + 2j, 3j, "A (1+2j), B 3j"),
        ("string", "-" * 99, "b", f"A '{'-' * 79}, B 'b'"),
    ],
)
def test_the_worst_values_are_exact_python_values(dtype, a, b, shown):
    found = diff(*(DeviceAddress.from_host(np.array([each]), dtype, device="cpu") for each in (a, b)))
    assert found.worst_values == (a, b) and set(map(type, found.worst_values)) == {type(a)}
    assert shown in str(found)


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ([5.0, 5.0], [0.0, 0.0], False),
        (2 * X, X, False),
        (1e-20 * X, 2e-20 * X, False),
        ((1.03 * X).astype(np.float16), X, False),
        *(((1.01 * X).astype(dtype), X, False) for dtype in (np.float16, ml_dtypes.bfloat16)),
        ((1.001 * X).astype(np.float16), X, True),
        ((X * (1 + 0.005 * np.sign(X[::-1]))).astype(np.float16), X, True),
        (np.full(99, 1e-7, np.float16), np.full(99, 1e-7), True),
        (np.float16([1000, 0, 0, 5]), np.float32([1000, 1, 2, 3]), False),
        (np.float32([-1e9] * 9 + [0]), np.float32([-1e9] * 9 + [3]), False),
        (np.float16([-65504, 0, -500]), np.float16([-65504, 0, 0]), False),
        (np.float32([50001, 7]), [50000, 7], False),
        (np.float16([2049, 7]), [2049, 7], True),
        (*np.array([[1, 8, 8], [2, 8, 8]], ml_dtypes.float8_e8m0fnu), False),
        ([16777217], [16777216], False),
        ([2**63 - 1], [2**63 - 2], False),
        (np.uint64([2**64 - 1]), np.int64([-1]), False),
        (np.uint64([2**62 + 1]), np.int64([2**62 + 1]), True),
        ([-INF, NAN, 1], [-INF, NAN, 1], True),
        ([-INF], [INF], False),
        ([NAN, 1], [1, NAN], False),
        ([NAN], [0], False),
        ([-1e30, -1e30, 1, 2], [-1e30, -1e30, 1, 3], False),
        ([1 + 1j], [1 - 1j], False),
        (X.astype(np.complex64), X, True),
        (["a", "b"], ["a", "c"], False),
        (["1"], [1], False),
        (np.float32(1), [1.0], True),
        (np.zeros((0, 2)), np.zeros((0, 3)), False),
        (X.astype(">f2"), np.asfortranarray(X), True),
        *((X.astype(dtype), X, True) for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn)),
        (X.astype(np.float16).astype(np.float32), X, False),
    ],
)
def test_what_passes_by_default(a, b, same):
    result = diff(a, b)
    assert bool(result) is same and str(result)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn])
def test_ulps_count_steps_across_zero(dtype):
    def of(code):
        return np.array([code], f"u{np.dtype(dtype).itemsize}").view(dtype)

    assert diff(of(5), of(2)).max_ulps == 3
    assert diff(-of(5), of(2)).max_ulps == 7


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([1, 50, 70_000]), st.sampled_from([0, 1e-3, 0.1]), st.booleans())
def test_mismatches_are_numpys_and_the_tolerance_given_passes(seed, size, rtol, special):
    random = np.random.default_rng(seed)
    b = random.standard_normal((size, 2))
    a = b + 0.01 * random.standard_normal(b.shape)
    if special:
        a.flat[random.integers(a.size, size=3)] = NAN, INF, -INF
    wrong, found = ~np.isclose(a, b, rtol, 0.01), diff(a, b, rtol=rtol, atol=0.01)
    assert (found.mismatches, found.nan) == (wrong.sum(), (np.isnan(a).sum(), 0))
    assert found.first_index == (tuple(np.argwhere(wrong)[0]) if wrong.any() else None)
    assert found.max_abs == np.abs(a - b)[np.isfinite(a)].max(initial=0)
    if special:
        assert found.passing_atol == found.passing_rtol == INF
    elif wrong.any():
        assert diff(a, b, rtol=rtol, atol=found.passing_atol) and diff(a, b, rtol=found.passing_rtol, atol=0.01)
        assert not diff(a, b, rtol=rtol, atol=found.passing_atol * 0.98)


def test_formats_do_not_matter_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("devaddr.debug.values._MAPPED", 1 << 18)
    values = np.random.default_rng(0).integers(-8, 8, (1501, 1499), np.int8)
    path = DeviceAddress.from_host(values, "int4", "FRACTAL_NZ", device="cpu").dump(tmp_path / "x", raw=True)
    found = diff(path, changed(values, (1500, 1400)))
    assert (found.mismatches, found.worst_index, found.max_ulps) == (1, (1500, 1400), 1)
    assert diff(path, values.T.reshape(values.shape)).diagnosis[0].endswith("axis order (1, 0)")


@pytest.mark.parametrize(
    ("wrong", "right", "finding"),
    [
        (X.transpose(0, 2, 3, 1).reshape(X.shape), X, "in the layout NHWC"),
        (X.transpose(0, 2, 3, 1), X, "in the layout NHWC"),
        (X.transpose(1, 0, 2, 3).reshape(X.shape).astype(np.float16), X, "axis order (1, 0, 2, 3)"),
        (X[0, :6, :, 0].T, X[0, :6, :, 0], "axis order (1, 0)"),
        (oracle.pack(X, "NC1HWC0"), X, "in the layout NC1HWC0"),
        (oracle.pack(X[:, :16], "nChw8c").reshape(4, 16, 6, 7), X[:, :16], "NC1HWC0(c0=8)|nChw8c"),
        (X.reshape(80, 42), X, "in logical order"),
        (changed(X, np.s_[:, 5]), X, "only channel 5"),
        (changed(X, np.s_[:, 16:]), X, "tail block differs: axis 1 from 16 on"),
        (np.float16([1, INF]), np.float32([1, 70000]), "overflowed float16"),
        (np.float32([1, INF]), np.float32([1, 70000]), "as if it had been float16"),
        (np.int8([1, 44]), np.int32([1, 300]), "overflowed int8"),
    ],
)
def test_the_cause_is_named_whichever_side_is_wrong(wrong, right, finding):
    for pair, side in (((wrong, right), "A"), ((right, wrong), "B")):
        last = diff(*pair).diagnosis[-1]
        assert any(words in last for words in finding.split("|")), last
        assert "layout" not in last or last.startswith(side)


def test_bytes_with_the_wrong_label_are_recognised(device, tmp_path):
    values = X[:, :16].astype(np.float16).reshape(2, 32, 6, 7)
    address = DeviceAddress(values.shape, "float16", "NC1HWC0", device=device)
    address.write_bytes(values)
    for wrong in (address, address.dump(tmp_path / "x")):
        assert diff(wrong, values).diagnosis == ("A is labelled NC1HWC0, but holds the values of B in logical order",)


@pytest.mark.parametrize("wrong", [X + 1, np.random.default_rng(1).permutation(X.ravel()).reshape(X.shape)])
def test_no_cause_is_made_up(wrong):
    assert diff(wrong, X).diagnosis == ()


@pytest.mark.parametrize(("factor", "dtype"), [(1.01, np.float16), (-1, np.float32), (1.5, ml_dtypes.float8_e5m2)])
def test_a_factor_is_named_and_the_tolerance_given_passes(factor, dtype):
    wrong = (factor * X).astype(dtype)
    found = diff(wrong, X)
    (finding,) = found.diagnosis
    assert float(finding.removeprefix("A is about ").removesuffix(" times B")) == pytest.approx(factor, 0.01)
    assert not found and diff(wrong, X, rtol=found.rtol, atol=found.passing_atol)


def test_a_moved_value_among_zeros_is_no_layout():
    zeros = np.zeros(X.shape)
    assert diff(changed(zeros, (1, 2, 3, 4)), changed(zeros, (2, 7, 1, 1))).diagnosis == ()


def test_runs_are_matched_by_name_in_execution_order():
    good = {"z": X, "y": X, "x": X, "extra": X}
    found = diff({"z": X, "new": X, "y": X + 1, "x": X * NAN}, dict(reversed(good.items())))
    assert (found.first_divergence, found.first_nan, found.only_a, found.only_b) == ("y", "x", ("new",), ("extra",))
    assert diff(good, good) and not diff({"z": X}, good) and not diff({}, {})


@pytest.mark.parametrize("bad", [-1, NAN, INF, "1"])
def test_a_bad_tolerance_is_refused(bad):
    with pytest.raises(devaddr.ArgumentError, match="atol"):
        diff(X, X, atol=bad)
