"""Other libraries' arrays that are not plain memory: their values, or an error that names the cause."""

import warnings

import numpy as np
import pytest
from support import assert_holds, need_cuda, places, ramp

import devaddr
from devaddr import DeviceAddress, debug

VALUES = ramp((2, 4))


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def blank():
    return DeviceAddress(VALUES.shape, "float32", device="cpu")


def written(write):
    write(address := blank())
    return address


# Each takes a tensor, and returns its values.
DOORS = {
    "from_host": lambda x: DeviceAddress.from_host(x, device="cpu"),
    "from_dlpack": DeviceAddress.from_dlpack,
    "upload": lambda x: written(lambda address: address.sync_host_to_device(x)),
    "assignment": lambda x: written(lambda address: address.__setitem__(..., x)),
    "write_bytes": lambda x: written(lambda address: address.write_bytes(x)),
    "list": lambda x: DeviceAddress.from_host([x], device="cpu")[0],
    "nested list": lambda x: DeviceAddress.from_host([[VALUES], [x]], device="cpu")[1, 0],
    "pack": lambda x: devaddr.pack(x, "ND"),
    "batch": lambda x: devaddr.batch_to_device([x], "cpu").wait()[0],
    "batch_copy": lambda x: written(lambda address: devaddr.batch_copy([address], [x])),
    "out": lambda x: DeviceAddress.from_host(VALUES, device="cpu").sync_device_to_host(x),
    "debug": lambda x: VALUES * debug.diff(x, VALUES).passed,
}


def odd_tensors(torch):
    """Each with what an error should say, and a call that passes it to a function."""
    plain = torch.tensor(VALUES)

    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls):
            return torch.Tensor._make_wrapper_subclass(cls, plain.shape)

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    def cut(nbytes):
        (tensor := torch.zeros(3, 4)[1:]).untyped_storage().resize_(nbytes)
        return tensor

    def given(make):
        return lambda call: call(make())

    return [
        ("Wrapper is a subclass", given(Wrapper)),
        ("FakeTensor is a subclass", given(lambda: torch._subclasses.FakeTensorMode().from_tensor(plain))),
        ("meta", given(lambda: plain.to("meta"))),
        ("no values yet", given(torch.nn.UninitializedParameter)),
        ("to_dense", given(plain.to_sparse)),
        ("to_dense", given(plain.to_mkldnn)),
        ("nested", given(lambda: torch.nested.nested_tensor(list(plain)))),
        ("quantized", given(lambda: torch.quantize_per_tensor(plain, 1.0, 0, torch.qint8))),
        ("released", given(lambda: cut(0))),
        ("cut to 40 bytes", given(lambda: cut(40))),
        ("no memory", given(lambda: torch._efficientzerotensor((3, 4))[1:])),
        ("no memory", lambda call: torch.vmap(lambda x: (call(x), x)[1])(plain[None])),
        ("no memory", lambda call: torch.func.grad(lambda x: (call(x), x.sum())[1])(plain)),
        ("no memory", lambda call: torch.func.functionalize(lambda x: (call(x), x)[1])(plain)),
    ]


@pytest.mark.parametrize("door", DOORS)
def test_a_tensor_without_plain_memory_is_refused_with_the_cause(torch, door):
    DeviceAddress.from_host(torch.ones(1), device="cpu")  # so that its class is a known one
    with warnings.catch_warnings(action="ignore"):
        for cause, passing in odd_tensors(torch):
            if door == "debug" and cause in ("to_dense", "nested", "quantized"):
                passing(lambda x: assert_holds(DeviceAddress.from_host(DOORS[door](x)), VALUES))
                continue
            with pytest.raises(devaddr.Error, match=cause):
                passing(DOORS[door])


@pytest.mark.parametrize("door", DOORS)
def test_a_subclass_with_plain_memory_gives_its_values(torch, door):
    tagged = torch.tensor(VALUES).as_subclass(type("Tagged", (torch.Tensor,), {}))
    np.testing.assert_array_equal(np.asarray(DOORS[door](tagged)), VALUES)


@pytest.mark.parametrize("door", DOORS)
def test_a_mask_is_not_dropped_in_silence(door):
    DOORS[door](np.ma.array(VALUES.copy(), mask=False))
    with pytest.warns(RuntimeWarning, match="mask"):
        DOORS[door](np.ma.array(VALUES.copy(), mask=VALUES == 3))


def refused_as_out(tensor):
    with pytest.raises(devaddr.ShapeError):
        blank()[0].sync_device_to_host(tensor)


@pytest.mark.parametrize(
    ("use", "writes"),
    [
        (lambda x: blank().sync_device_to_host(x), True),
        (lambda x: blank().async_device_to_host(x[:, :]).wait(), True),
        (lambda x: devaddr.pack(VALUES, "ND", out=x), True),
        (lambda x: devaddr.batch_copy([x], [blank()]).wait(), True),
        (lambda x: DeviceAddress.from_dlpack(x).sync_host_to_device(VALUES), True),
        (lambda x: DeviceAddress.from_dlpack(x)[:, 1].sync_device_to_device(blank()[:, 0]), True),
        (lambda x: DeviceAddress.from_dlpack(x).use(mode="w")(lambda: None)(), True),
        (lambda x: np.from_dlpack(DeviceAddress.from_dlpack(x)), False),
        (refused_as_out, False),
        (lambda x: blank().sync_device_to_device(DeviceAddress.from_dlpack(x)), False),
        (lambda x: DeviceAddress.from_dlpack(x).ptr, False),
    ],
)
def test_autograd_sees_a_write_to_a_saved_tensor(torch, use, writes):
    weight, x = torch.ones(VALUES.shape, requires_grad=True), torch.tensor(VALUES)
    loss = (weight * x).sum()
    use(x)
    if writes:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    else:
        loss.backward()
        assert weight.grad.equal(x)


def test_an_inference_tensor_can_be_written(torch):
    with torch.inference_mode():
        tensor = torch.zeros(VALUES.shape)
    DeviceAddress.from_dlpack(tensor).sync_host_to_device(VALUES)
    assert tensor.sum() == VALUES.sum() and not blank().sync_device_to_host(tensor).any()


def test_every_dtype_that_is_imported_from_pytorch_goes_back(torch):
    dtypes, taken = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}, set()
    codes = torch.arange(64, dtype=torch.uint8).reshape(2, 32) % 2
    with warnings.catch_warnings(action="ignore"):
        for dtype in dtypes - {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}:
            try:
                address = DeviceAddress.from_dlpack(codes[:, :16].view(dtype))
            except devaddr.Error:
                continue
            back = torch.from_dlpack(address)[1:]
            assert back.view(torch.uint8).equal(codes[1:, :16])
            taken |= {dtype} & {back.dtype}  # PyTorch itself exports some as uint8
    assert {torch.float4_e2m1fn_x2, torch.bfloat16, torch.complex32, torch.float8_e8m0fnu} <= taken


def test_a_list_that_holds_itself_is_refused():
    (cycle := []).append(cycle)
    with pytest.raises(devaddr.ShapeError, match="nested"):
        DeviceAddress.from_host(cycle)


def test_a_capsule_is_refused_with_advice_that_works():
    with pytest.raises(devaddr.DTypeError, match="pass the tensor"):
        DeviceAddress.from_dlpack(VALUES.__dlpack__())


class Interface:
    def __init__(self, address, **changes):
        self.address, self.__cuda_array_interface__ = address, address.__cuda_array_interface__ | changes


def test_an_array_with_only_the_cuda_interface_is_imported(device):
    need_cuda(device)
    for gpu in (place for place in places(device) if place != "cpu"):
        base = DeviceAddress.from_host(VALUES, device=gpu)
        imported = DeviceAddress.from_dlpack(Interface(base[:, ::-2]))
        assert (imported.device, imported.strides) == (gpu, (16, -8))
        assert_holds(imported, VALUES[:, ::-2])
    with pytest.raises(devaddr.StateError, match="read-only"):
        DeviceAddress.from_dlpack(Interface(base, data=(base.ptr, True))).fill(0)
    for changes, cause in [
        ({"mask": base}, "mask"),
        ({"typestr": ">f4"}, "type string"),
        ({"strides": (16, 3)}, "whole elements"),
        ({"data": None}, "malformed"),
        ({"data": (VALUES.ctypes.data, False)}, "not CUDA"),
    ]:
        with pytest.raises(devaddr.Error, match=cause):
            DeviceAddress.from_dlpack(Interface(base, **changes))
    with pytest.raises(devaddr.DeviceError, match="from_dlpack"):
        DeviceAddress.from_host(Interface(base))
    base.offload().wait()
    assert base.location == "host"


def test_a_stream_of_pytorchs_cpu_is_refused(torch, device):
    need_cuda(device)
    with pytest.raises(devaddr.DeviceError, match="not a CUDA stream"):
        DeviceAddress(1, "int8", device=device).fill(0, stream=torch.Stream("cpu"))
