"""The quantized checkpoints of other tools, and our own files of scaled tensors."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from oracle import assert_same
from support import PATIENCE

import devaddr
from devaddr import DeviceAddress, FileFormatError, Scaling, cli, load_weights, open_weights, save_weights

E4M3, E2M1, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16
N, K = 24, 96
FIXTURE = Path(__file__).parent / "fixtures" / "weights-v2.safetensors"
CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
CODES |= {"int8": "I8", "uint8": "U8", "int32": "I32", "int64": "I64"}
NORM = {"norm.weight": np.float32([1.5, 2])}


def draw(*shape, below=16):
    return np.random.default_rng([below, *shape]).integers(0, below, shape)


def scales_of(*shape, dtype="float32"):
    return ((draw(*shape, below=100) + 1) / 777).astype(dtype)


def spread(scales, *block, shape=(N, K)):
    """One for each value."""
    scales = scales.astype("float32")
    for axis, size in enumerate(block, scales.ndim - len(block)):
        scales = np.repeat(scales, size, axis)
    return scales[..., : shape[0], : shape[1]]


def words(codes, axis=-1, bits=4, order=None, dtype="uint32"):
    """Codes packed along an axis, the first in the lowest bits."""
    count = np.dtype(dtype).itemsize * 8 // bits
    codes = np.moveaxis(codes, axis, -1)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    groups = codes.reshape(*codes.shape[:-1], -1, count)[..., order or slice(None)]
    packed = np.moveaxis((groups << bits * np.arange(count)).sum(-1).astype(dtype), -1, axis)
    return np.ascontiguousarray(packed).view("int32" if dtype == "uint32" else dtype)


def e2m1(codes):
    return codes.astype("uint8").view(E2M1).astype("float32")


def compressed(format, targets=("Linear",), **weights):
    group = {"targets": list(targets), "weights": {"symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def conventions():
    """For each: its config, the tensors of the module `proj`, and the real values of its weight."""
    fp8, codes, pairs = draw(N, K, below=0x7F).astype("uint8").view(E4M3), draw(N, K), words(draw(N, K), dtype="uint8")
    real, powers, one = fp8.astype("float32"), draw(N, 3, below=20) + 117, np.float32(0.3)
    mx, small = spread(2.0 ** (powers - 127), 32), scales_of(N, 6, dtype=E4M3)
    half, zeros, groups = scales_of(N, 3, dtype="float16"), draw(N, 3), np.arange(K) // 32
    s = scales_of(2, 2)
    yield (
        "fp8",
        {"quant_method": "fp8", "weight_block_size": [20, 64]},
        {"weight": fp8, "weight_scale_inv": s},
        real * spread(s, 20, 64),
    )
    yield "fp8 by tensor", {"quant_method": "fp8"}, {"weight": fp8, "weight_scale": np.array(one)}, real * one
    s = scales_of(N, 1, dtype=BF16)
    yield "fbgemm", {"quant_method": "fbgemm_fp8"}, {"weight": fp8, "weight_scale": s}, real * s.astype("float32")
    config, signed = compressed("int-quantized", strategy="channel"), (codes - 9).astype("int8")
    yield "int8", config, {"weight": signed, "weight_scale": s}, signed * s.astype("float32")
    config, s = compressed("float-quantized", ["re:.*roj"], strategy="block", block_structure=[20, 64]), scales_of(2, 2)
    config["config_groups"] = {
        "a": compressed("", strategy="block", block_structure=[16, 48])["config_groups"]["group_0"],
        **config["config_groups"],
    }
    yield "two groups", config, {"weight": fp8, "weight_scale": s}, real * spread(s, 20, 64)
    for bits, shape, symmetric in (4, (N, K), True), (4, (N - 3, K - 3), False), (8, (N, K - 1), True):
        config = compressed("pack-quantized", strategy="group", group_size=32, num_bits=bits, symmetric=symmetric)
        q, z = draw(*shape, below=2**bits), np.full((shape[0], 3), 2 ** (bits - 1)) if symmetric else zeros[: shape[0]]
        tensors = {
            "weight_packed": words(q, bits=bits),
            "weight_scale": half[: shape[0]],
            "weight_shape": np.int64(shape),
        }
        tensors |= {} if symmetric else {"weight_zero_point": words(z, 0)}
        yield (
            f"packed {bits} {shape}",
            config,
            tensors,
            (q - spread(z, 32, shape=shape)) * spread(half, 32, shape=shape),
        )
    config = compressed("int-quantized", strategy="group", group_size=32, symmetric=False)
    symmetric = compressed("", ["Embedding"], strategy="group", group_size=32)["config_groups"]["group_0"]
    config["config_groups"] = {"a": symmetric, **config["config_groups"]}
    tensors = {"weight": signed, "weight_scale": half, "weight_zero_point": zeros.astype("int8")}
    yield "groups by class", config, tensors, (signed - spread(zeros, 32)) * spread(half, 32)
    config = compressed("mxfp4-pack-quantized", strategy="group", group_size=32)
    yield "mxfp4", config, {"weight_packed": pairs, "weight_scale": powers.astype("uint8")}, e2m1(codes) * mx
    config = compressed("mxfp8-quantized", strategy="group", group_size=32)
    yield "mxfp8", config, {"weight": fp8, "weight_scale": powers.astype("uint8")}, real * mx
    config = compressed("nvfp4-pack-quantized", strategy="tensor_group", group_size=16)
    tensors = {"weight_packed": pairs, "weight_scale": small, "weight_global_scale": np.float32([one])}
    yield "nvfp4 divides", config, tensors, e2m1(codes) * (spread(small, 16) / one)
    tensors = tensors | {"weight_scale": small.view("uint8")}
    yield "nvfp4 with scales as bytes", config, tensors, e2m1(codes) * (spread(small, 16) / one)
    tensors = {"weight": pairs, "weight_scale": small, "weight_scale_2": np.array(one)}
    yield (
        "nvfp4 multiplies",
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        tensors,
        e2m1(codes) * (spread(small, 16) * one),
    )
    tensors = {
        "weight_blocks": pairs.reshape(2, N // 2, 3, 16),
        "weight_scales": powers.astype("uint8").reshape(2, -1, 3),
    }
    yield "gpt-oss", {"quant_method": "mxfp4"}, tensors, (e2m1(codes) * mx).reshape(2, -1, K).transpose(0, 2, 1)
    for kind, index in ("gptq", groups), ("gptq_v2", groups), ("gptq", np.random.default_rng(0).permutation(groups)):
        config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": kind}
        tensors = {"qweight": words(codes.T, 0), "qzeros": words((zeros.T - (kind == "gptq")) % 16), "scales": half.T}
        expected = (codes - zeros[:, index]).astype("float32") * half[:, index]
        yield kind + " permuted" * (index is not groups), config, tensors | {"g_idx": index.astype("int32")}, expected
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(codes.T, order=order), "qzeros": words(zeros.T, order=order), "scales": half.T}
    yield (
        "awq",
        {"quant_method": "awq", "bits": 4, "group_size": 32},
        tensors,
        (codes - spread(zeros, 32)) * spread(half, 32),
    )


CONVENTIONS = {
    name: (config, {f"proj.{leaf}": part for leaf, part in tensors.items()}, np.ascontiguousarray(real, "float32"))
    for name, config, tensors, real in conventions()
}


def write_file(path, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data := data + array.tobytes())]
        header[name] = {"dtype": CODES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
    path.write_bytes(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + data)


def model(folder, config, tensors):
    """Each tensor has a shard of its own."""
    folder.mkdir()
    shards = {name: f"{number}.safetensors" for number, name in enumerate(tensors | NORM)}
    for name, array in (tensors | NORM).items():
        write_file(folder / shards[name], {name: array})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    if config:
        (folder / "config.json").write_text(json.dumps({"dtype": "float32", "quantization_config": config}))
    return folder


def read_file(path):
    return {
        name: (each["dtype"], each["shape"], bytes(each["data"]))
        for name, each in safetensors.deserialize(path.read_bytes())
    }


def version_of(path):
    return json.loads(safetensors.safe_open(path, "np").metadata()["devaddr"])["version"]


def command(*arguments):
    return cli.main(list(map(str, arguments)))


@pytest.mark.parametrize("name", CONVENTIONS)
def test_each_convention_reads_as_its_real_values(device, tmp_path, name):
    config, tensors, real = CONVENTIONS[name]
    weights = open_weights(folder := model(tmp_path / "model", config, tensors), device=device)
    weight = weights["proj.weight"]
    assert (list(weights), weight.location, weight.scaling is None) == (
        ["proj.weight", *NORM],
        "file",
        "permuted" in name,
    )
    assert_same(np.asarray(weight), real), assert_same(np.asarray(weight[1::5, 7:11]), real[1::5, 7:11])
    weight.prefetch().wait(PATIENCE)
    assert_same(np.asarray(weight), real)
    loaded = load_weights(folder, device=device, dtype="bfloat16")
    assert (loaded["proj.weight"].read_bytes(), loaded["norm.weight"].dtype) == (real.astype(BF16).tobytes(), BF16)
    for raw in (load_weights(folder, device=device), open_weights(folder, device=device, raw=True)):
        assert {name: raw[name].read_bytes() for name in tensors} == {
            name: each.tobytes() for name, each in tensors.items()
        }


@pytest.mark.parametrize("name", CONVENTIONS)
def test_the_commands_and_a_save_keep_the_real_values(tmp_path, capsys, name):
    config, tensors, real = CONVENTIONS[name]
    folder = model(tmp_path / "model", config, tensors)
    write_file(expected := tmp_path / "expected.safetensors", {"proj.weight": real} | NORM)
    save_weights(saved := tmp_path / "saved.safetensors", open_weights(folder, device="cpu"))
    for source in (folder, saved):
        assert command("diff", source, expected, "--rtol", 0, "--atol", 0) == 0
        assert command("convert", source, tmp_path / "plain.safetensors", "--dtype", "float32") == 0
        assert read_file(tmp_path / "plain.safetensors") == read_file(expected)
    assert not capsys.readouterr().err


def test_a_folder_is_dequantized_to_a_folder_with_its_other_files(tmp_path):
    config, tensors, real = CONVENTIONS["fp8"]
    folder = model(tmp_path / "model", config, tensors | {"proj.input_scale": np.float32([1e-9])})
    kept = ["1_Pooling/config.json", "tokenizer.bin", "tokenizer.json"]
    for name in (*kept, "hf_quant_config.json", "pytorch_model.bin", "original/params.json", "original/weights.pth"):
        (folder / name).parent.mkdir(exist_ok=True), (folder / name).write_text("{}")
    assert np.asarray(load_weights(folder, device="cpu", dtype="float16")["proj.input_scale"]) == np.float32(1e-9)
    out = tmp_path / "out"
    assert command("convert", folder, out, "--dtype", "bf16") == 0
    assert {str(path.relative_to(out)) for path in out.rglob("*.*")} == {"config.json", "model.safetensors", *kept}
    assert json.loads((out / "config.json").read_text()) == {"dtype": "bfloat16"}
    written = read_file(out / "model.safetensors")
    assert written.pop("proj.weight") == ("BF16", [N, K], real.astype(BF16).tobytes()) and list(written) == list(NORM)
    assert version_of(out / "model.safetensors") == 1
    assert command("convert", folder, tmp_path / "raw.safetensors") == 0
    assert read_file(tmp_path / "raw.safetensors").keys() > tensors.keys()


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("fp8", "config.json", {"text_config": {"quantization_config": CONVENTIONS["fp8"][0]}}),
        ("nvfp4 multiplies", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_the_config_is_found_where_its_tool_puts_it(tmp_path, name, file, content):
    _, tensors, real = CONVENTIONS[name]
    (model(tmp_path / "model", None, tensors) / file).write_text(json.dumps(content), encoding="utf-8-sig")
    assert_same(np.asarray(open_weights(tmp_path / "model", device="cpu")["proj.weight"]), real)


FP8, GPTQ = CONVENTIONS["fp8"][1], CONVENTIONS["gptq"][1]
BITSANDBYTES = {"proj.weight": np.ones((8, 1), "uint8"), "proj.weight.absmax": np.float32([2e-8])}
PACKED, TINY = CONVENTIONS["packed 4 (24, 96)"][1], np.float32([2e-8])
GROUPS = {size: compressed("pack-quantized", strategy="group", group_size=size, num_bits=4) for size in (32, 40)}
UNKNOWN = [
    (None, {"e.up.values": FP8["proj.weight"], "e.up.scales": TINY}, "no config.json"),
    (None, {"w1": np.ones((N, K), "int8"), "w1.scale": TINY}, "no config.json"),
    (None, {"proj.W_q": np.ones((N, K), "uint8"), "proj.scale": TINY}, "no config.json"),
    ({"quant_method": "exl3"}, {"proj.trellis": np.ones((2, 2), "int32"), "proj.suh": TINY}, "quant_method 'exl3'"),
    (compressed("dense"), {"proj.compressed": TINY, "proj.bitmask": np.ones((1, 1), "uint8")}, "does not describe"),
    (
        CONVENTIONS["gptq"][0] | {"desc_act": True},
        {name: part for name, part in GPTQ.items() if name != "proj.g_idx"},
        "'proj.g_idx' is missing",
    ),
    (
        compressed("pack-quantized", strategy="group", group_size=32, num_bits=4, actorder="group"),
        PACKED,
        "'proj.weight_g_idx' is missing",
    ),
    (
        GROUPS[32] | {"config_groups": {size: each["config_groups"]["group_0"] for size, each in GROUPS.items()}},
        PACKED,
        "several config groups fit",
    ),
    (None, FP8, "no config.json"),
    (None, GPTQ, "no config.json"),
    (None, {"w": FP8["proj.weight"], "w_scale": np.float32([2e-8])}, "no config.json"),
    (None, {"proj.weight": FP8["proj.weight"], "proj.scale_weight": np.float32([2e-8])}, "no config.json"),
    (None, {"proj.weight": FP8["proj.weight"], "proj.weight_quantizer._amax": np.float32([2e-8])}, "no config.json"),
    (CONVENTIONS["fp8"][0], {"experts.gate_up_proj": FP8["proj.weight"]}, "a part is missing"),
    ({"quant_method": "bitsandbytes"}, BITSANDBYTES, "quant_method 'bitsandbytes'"),
    ({"quant_method": "gptq", "bits": 3, "group_size": 32}, GPTQ, "not of 3"),
    (CONVENTIONS["fp8"][0], {"proj.weight": FP8["proj.weight"]}, "a part is missing"),
    (CONVENTIONS["fp8"][0], FP8 | {"proj.weight": np.ones((N, K // 2), "int8")}, "int8 values"),
]


@pytest.mark.parametrize(("config", "tensors", "cause"), UNKNOWN, ids=range(len(UNKNOWN)))
def test_weights_that_cannot_be_scaled_are_not_cast_and_the_user_is_told(tmp_path, capsys, config, tensors, cause):
    folder = model(tmp_path / "model", config, tensors)
    for read, options in ((load_weights, {"dtype": "float16"}), (open_weights, {})):
        with pytest.warns(RuntimeWarning, match=f"parts of quantized.*{cause}.*not scaled"):
            loaded = read(folder, device="cpu", **options)
        assert all(loaded[name].read_bytes() == each.tobytes() for name, each in tensors.items())
    assert command("convert", folder, tmp_path / "out.safetensors", "--dtype", "*=float16") == 0
    written = read_file(tmp_path / "out.safetensors")
    assert cause in capsys.readouterr().err and written["norm.weight"][0] == "F16"
    assert all(written[name][2] == each.tobytes() for name, each in tensors.items())
    assert command("inspect", folder) == 0 and cause in capsys.readouterr().out
    if config:
        assert command("convert", folder, tmp_path / "out", "--dtype", "float16") == 0
        assert "quantization_config" in (tmp_path / "out" / "config.json").read_text()


def test_parts_that_were_separated_from_their_config_are_not_cast_in_silence(tmp_path, capsys):
    for number, (name, array) in enumerate(FP8.items(), 1):
        write_file(shard := tmp_path / f"model-0000{number}-of-00002.safetensors", {name: array})
        with pytest.warns(RuntimeWarning, match=name):
            assert load_weights(shard, device="cpu", dtype="float16")[name].dtype == array.dtype
    folder = model(tmp_path / "model", *CONVENTIONS["fp8"][:2])
    assert command("convert", folder, f"{tmp_path}/run/") == 0
    assert command("convert", tmp_path / "run", tmp_path / "out.safetensors", "--dtype", "bf16") == 0
    assert (
        "not scaled" in capsys.readouterr().err
        and read_file(tmp_path / "out.safetensors")["proj.weight"][0] == "F8_E4M3"
    )
    for only, warns in ("proj.weight", True), ("proj.*", False), ("norm.*", False):
        assert command("convert", folder, tmp_path / "out.safetensors", "--only", only) == 0
        assert ("leaves out the other parts of proj.weight" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("name", ["fp8", "gptq permuted"])
def test_real_values_are_not_truncated_to_integers(tmp_path, capsys, name):
    folder = model(tmp_path / "model", *CONVENTIONS[name][:2])
    with pytest.raises(devaddr.DTypeError, match=r"'proj.weight'.*truncated to int8; scaling="):
        load_weights(folder, device="cpu", dtype="int8")
    assert command("convert", folder, tmp_path / "out.safetensors", "--dtype", "int8") == 2
    assert "--quantize" in capsys.readouterr().err


def test_a_model_takes_a_weight_with_permuted_groups_in_its_own_dtype(tmp_path):
    torch = pytest.importorskip("torch")
    from devaddr.torch import load_model

    config, tensors, real = CONVENTIONS["gptq permuted"]
    net = torch.nn.ModuleDict({"proj": torch.nn.Linear(K, N, False, "meta", torch.float16)})
    net["norm"] = torch.nn.RMSNorm(2)
    load_model(net, model(tmp_path / "model", config, tensors), device="cpu")
    assert_same(net.proj.weight.numpy(), real.astype("float16"))


def test_scales_for_activations_and_a_weight_that_keeps_its_dtype_are_left_alone(tmp_path):
    config, tensors, real = CONVENTIONS["packed 4 (24, 96)"]
    tiny = dict.fromkeys(["proj.activation_scale", "e.up_proj_activation_scale", "attention.k_scale"], np.float32(2e-8))
    folder = model(tmp_path / "model", config, tensors | tiny)
    save_weights(tmp_path / "ours.safetensors", open_weights(folder, device="cpu"))
    for source in (folder, tmp_path / "ours.safetensors"):
        loaded = load_weights(source, device="cpu", dtype=lambda name, shape, dtype: "f2" if dtype == "f4" else dtype)
        assert {name: np.asarray(loaded[name]) for name in tiny} == tiny and loaded["norm.weight"].dtype == "f2"
        assert_same(np.asarray(loaded["proj.weight"]), real)


def test_stacked_experts_have_a_scale_each(tmp_path):
    values, scales = FP8["proj.weight"].reshape(2, -1, K), scales_of(2, 1, 1)
    folder = model(tmp_path / "model", {"quant_method": "fp8"}, {"e.up": values, "e.up_scale_inv": scales})
    assert_same(np.asarray(open_weights(folder, device="cpu")["e.up"]), values.astype("float32") * scales)


def test_an_empty_tensor_with_a_tensor_scale_leaves_its_file_whole(tmp_path):
    write_file(path := tmp_path / "m.safetensors", {"k": EXACT, "z": np.zeros((0, 32), "float32")})
    assert command("convert", path, path, "--quantize", "z=nvfp4") == 0
    save_weights(path, load_weights(path, device="cpu"))
    assert [np.asarray(each).shape for each in load_weights(path, device="cpu").values()] == [EXACT.shape, (0, 32)]


def test_a_plain_model_with_scales_of_its_own_is_cast_without_a_warning(tmp_path):
    tensors = {"logit_scale": np.float32([2]), "mask": np.ones((2, 2), "uint8"), "a.layer_scale": np.float32([3])}
    loaded = load_weights(model(tmp_path / "model", None, tensors), device="cpu", dtype="float16")
    assert [each.dtype.name for each in loaded.values()] == ["float16", "uint8", "float16", "float16"]


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("fp8", {"weight_block_size": [128, 128]}, {}, r"scales has shape \(2, 2\), expected \(1, 1\)"),
        ("fp8", {"weight_block_size": ["a"]}, {}, "size of a block"),
        ("gptq", {"group_size": float("inf")}, {}, "size of a block"),
        ("gptq", {}, {"proj.g_idx": np.full(K, 3, "int32")}, "past its scales"),
        ("awq", {}, {"proj.qzeros": np.zeros((3, 2), "int32")}, "cannot hold"),
    ],
)
def test_parts_that_contradict_their_config_are_refused(tmp_path, name, config, tensors, message):
    folder = model(tmp_path / "model", CONVENTIONS[name][0] | config, CONVENTIONS[name][1] | tensors)
    with pytest.raises(FileFormatError, match=f"safetensors: the quantized weight 'proj.weight'.*{message}"):
        open_weights(folder, device="cpu")


def test_a_write_to_a_quantized_weight_never_reaches_its_files(tmp_path):
    for name in ("gptq", "packed 4 (24, 96)", "gptq permuted"):
        config, tensors, real = CONVENTIONS[name]
        weight = open_weights(folder := model(tmp_path / name, config, tensors), device="cpu")["proj.weight"]
        weight[8] = 0
        assert np.array_equal(np.asarray(weight), real * (np.arange(N) != 8)[:, None])
        assert_same(np.asarray(open_weights(folder, device="cpu")["proj.weight"]), real)


MXFP4 = Scaling((32,), "float8_e8m0fnu", "floor")
EXACT = e2m1(draw(N, K)) * spread(2.0 ** draw(N, 3, below=5), 32)
EXACT[:, ::32] = 6 * 2.0 ** draw(N, 3, below=5)  # so that MXFP4 holds every value


def test_a_load_quantizes_matrices_and_leaves_the_rest(device, tmp_path):
    write_file(path := tmp_path / "m.safetensors", {"w": EXACT, "steps": np.ones((2, 2), "int64")} | NORM)
    loaded = load_weights(path, device=device, dtype="fp4", scaling=MXFP4)
    assert [(each.dtype.name, each.scaling) for each in loaded.values()] == [
        ("float4_e2m1fn", MXFP4),
        ("int64", None),
        ("float32", None),
    ]
    assert_same(np.asarray(loaded["w"]), EXACT)
    chosen = load_weights(
        path,
        device=device,
        dtype=lambda name, shape, dtype: "fp4" if name == "w" else "float16",
        scaling=lambda name, shape, dtype: MXFP4 if name == "w" else None,
    )
    assert (chosen["w"].scaling, chosen["norm.weight"].dtype) == (MXFP4, np.float16)
    with pytest.raises(devaddr.DTypeError, match=r"'w'.*at most 8 bits"):
        load_weights(path, device=device, scaling=MXFP4)


@pytest.mark.parametrize("most", [None, 100])
def test_scaled_tensors_are_saved_as_their_parts_and_only_their_files_get_version_2(device, tmp_path, most):
    scaling = Scaling((16,), E4M3, "nvfp4", format="SCALES_128X4")
    saved = {"w": DeviceAddress.from_host(EXACT, "fp4", "FRACTAL_NZ", device=device, scaling=scaling)}
    saved |= {"cut": saved["w"][:, 3:40], **NORM}
    save_weights(f"{tmp_path}/", saved, max_shard_bytes=most)
    files = sorted(tmp_path.glob("*.safetensors"))
    assert list(map(version_of, files)) == ([2, 1, 1] if most else [2])
    assert {"w.values", "w.scales", "w.tensor_scale"} <= read_file(files[0]).keys() and "w" not in read_file(files[0])
    for loaded in (load_weights(tmp_path, device=device), open_weights(tmp_path, device=device)):
        assert (list(loaded), loaded["w"].scaling, loaded["w"].format) == (list(saved), scaling, "FRACTAL_NZ")
        for part in ("values", "scales", "tensor_scale"):
            assert getattr(loaded["w"], part).read_bytes() == getattr(saved["w"], part).read_bytes()
        assert_same(np.asarray(loaded["cut"]), np.asarray(saved["w"])[:, 3:40])
    with pytest.raises(devaddr.ArgumentError, match="part of the scaled tensor 'w'"):
        save_weights(tmp_path / "clash.safetensors", saved | {"w.scales": np.ones(1)})


def test_a_file_of_version_2_still_opens_and_a_later_or_damaged_one_is_refused(device, tmp_path):
    loaded = load_weights(FIXTURE, device=device)
    assert [each.scaling for each in loaded.values()] == [MXFP4, Scaling((4,), "float16", "minmax"), None]
    assert [np.asarray(each).tolist() for each in loaded.values()] == [[[12, -1, 3]], [[-2, 0, 1, 13]], [1.5, 2]]
    for old, new, message in [
        (rb"version\":2", rb"version\":3", "version 3.*upgrade"),
        (rb"[32]", rb"[ 2]", "scales has shape"),
        (b'"mx.scales"', b'"mx.scalez"', "mx.scales"),
    ]:
        (path := tmp_path / "bad.safetensors").write_bytes(FIXTURE.read_bytes().replace(old, new))
        with pytest.raises(FileFormatError, match=f"bad.safetensors.*{message}"):
            load_weights(path, device=device)


def test_the_command_quantizes_to_our_own_files_and_back(tmp_path, capsys):
    folder = model(tmp_path / "model", None, {"a.weight": EXACT, "head.weight": EXACT})
    schemes = "--quantize", "mxfp4", "--quantize", "head.*=none", "--dtype", "bf16"
    assert command("convert", folder, tmp_path / "out", *schemes, "--max-shard-size", "2KB") == 0
    assert len(list((tmp_path / "out").glob("model-*-of-00003.safetensors"))) == 3
    weights = open_weights(tmp_path / "out", device="cpu")
    assert [(each.dtype.name, each.scaling) for each in weights.values()] == [
        ("float4_e2m1fn", MXFP4),
        *[("bfloat16", None)] * 2,
    ]
    assert (
        command("inspect", tmp_path / "out") == 0 and "as float4_e2m1fn with Scaling((32,)" in capsys.readouterr().out
    )
    assert command("diff", tmp_path / "out", folder, "--rtol", 0, "--atol", 0) == 0
    assert command("convert", tmp_path / "out", tmp_path / "a.npy", "--only", "a.weight") == 0
    assert devaddr.load_dump(tmp_path / "a.npy", device="cpu").scaling == MXFP4
    assert_same(np.asarray(devaddr.load_dump(tmp_path / "a.npy", device="cpu")), EXACT)
    for scheme in ["fp8", "fp8-row", "fp8-tensor", "int8", "int4", "uint4", "mxfp8", "NVFP4"]:
        assert command("convert", folder, tmp_path / "q.safetensors", "--quantize", scheme) == 0
        error = np.asarray(load_weights(tmp_path / "q.safetensors", device="cpu")["a.weight"]) - EXACT
        assert np.linalg.norm(error) < (0.2 if "4" in scheme else 0.04) * np.linalg.norm(EXACT)
    capsys.readouterr()
    for bad in (("--quantize", "fp5"), ("--max-shard-size", "big")):
        assert command("convert", folder, tmp_path / "x.safetensors", *bad) == 2
        assert re.search("is not (one of fp8|a size)", capsys.readouterr().err)
