"""What every rank of a group checks, against NumPy. Each rank can work out the inputs of all the others."""

import asyncio
import functools
import gc
import importlib
import threading

import numpy as np
import pytest
from support import PATIENCE, assert_holds, held_stream, still_running, tiled

import devaddr
from devaddr import DeviceAddress
from devaddr.distributed import MismatchError

CHECKS = {}
NUMPY = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "avg": np.mean}


def check(function):
    CHECKS[function.__name__] = function
    return function


def of_several(function):
    """A check that needs more than one rank."""
    function.fewest = 2
    return check(function)


def at_one_size(function):
    """A check that is slow, and gains nothing from being repeated with each number of ranks."""
    function.slow = True
    return check(function)


def chosen(brief):
    return [name for name, check in CHECKS.items() if not (brief and hasattr(check, "slow"))]


def numpy_dtype(name):
    """Importing ml_dtypes takes each rank longer than most checks do."""
    return np.dtype(name if hasattr(np, name) else getattr(importlib.import_module("ml_dtypes"), name))


def values(rank, shape, dtype="float32"):
    """Small integers, so that sums and products are exact in any order."""
    random, dtype = np.random.default_rng(rank), numpy_dtype(dtype)
    kind = dtype.kind
    numbers = random.integers(0 if kind in "ub" else -3, 2 if kind == "b" else 4, shape)
    return np.asarray(numbers + 1j * random.integers(-2, 3, shape) if kind == "c" else numbers).astype(dtype)


def everyone(group, shape, dtype="float32"):
    return [values(rank, shape, dtype) for rank in range(group.size)]


def put(group, array, format="DefaultFormat"):
    return DeviceAddress.from_host(array, format=format, device=group.device)


def blank(group, shape, dtype="float32", format="DefaultFormat"):
    return DeviceAddress(shape, dtype, format, device=group.device)


def reduced(op, arrays):
    dtype = arrays[0].dtype
    wide = "int64" if "int" in dtype.name else "complex128" if dtype.kind == "c" else "float64"
    return np.asarray(NUMPY[op](np.stack(arrays).astype(wide), axis=0)).astype(dtype)


def assert_reduced(address, op, arrays):
    got, expected = address.sync_device_to_host(), reduced(op, arrays)
    if op == "avg":  # an engine may divide before it adds
        library = np if expected.dtype.kind in "fc" else importlib.import_module("ml_dtypes")
        epsilon = float(library.finfo(expected.dtype).eps)
        np.testing.assert_allclose(got.astype("complex128"), expected.astype("complex128"), atol=4 * epsilon)
    else:
        np.testing.assert_array_equal(got, expected)


def neighbours(group):
    return (group.rank + 1) % group.size, (group.rank - 1) % group.size


@check
def every_reduction(group):
    arrays, root = everyone(group, (2 * group.size, 3)), group.size - 1
    for op in NUMPY:
        everywhere, at_root, source = (put(group, arrays[group.rank]) for _ in range(3))
        share = blank(group, (2, 3))
        task = group.all_reduce(everywhere, op)
        group.reduce(at_root, root, op)
        group.reduce_scatter(share, source, op)
        assert_reduced(everywhere, op, arrays)
        assert task.wait() is None
        assert_reduced(at_root, op, arrays if group.rank == root else [arrays[group.rank]])
        assert_reduced(share, op, [array[2 * group.rank :][:2] for array in arrays])
        assert_holds(source, arrays[group.rank])


@at_one_size
def every_kind_of_dtype(group):
    names = "bool int8 uint8 int16 uint16 int32 uint64 int4 float16 bfloat16 float8_e4m3fn float64 complex64"
    if group.backend == "nccl":  # each compiles two kernels, and is widened as int4 is
        names = names.replace(" int16 uint16", "")
    for dtype in names.split():
        arrays = everyone(group, (7,), dtype)
        complex_ops = ["sum", "avg"] + ["prod"] * (group.backend != "nccl")
        ops = complex_ops if "complex" in dtype else ["sum", "prod", "min", "max"] + ["avg"] * ("float" in dtype)
        addresses = {op: put(group, arrays[group.rank]) for op in ops}
        with group.grouped():
            for op, address in addresses.items():
                group.all_reduce(address, op)
        for op, address in addresses.items():
            assert_reduced(address, op, arrays)


@at_one_size
def narrow_floats_accumulate_in_float32_and_nan_wins(group):
    if group.backend == "nccl":
        return
    for dtype, big in (("float16", 2048), ("bfloat16", 256)):  # big + 1 rounds back to big
        arrays = [
            np.where(np.arange(group.size) == rank, big, 1).astype(numpy_dtype(dtype)) for rank in range(group.size)
        ]
        group.all_reduce(address := put(group, arrays[group.rank]))
        assert_holds(address, reduced("sum", arrays))
    group.all_reduce(address := put(group, np.float16([60000])), "avg")
    assert_holds(address, [60000])
    arrays = [np.array([-np.inf, rank - 1.5, *np.where(np.arange(4) == rank, np.nan, rank)]) for rank in range(4)]
    for op in ("min", "max"):
        group.all_reduce(address := put(group, arrays[group.rank]), op)
        assert_holds(address, reduced(op, arrays[: group.size]))


@of_several
def overflow_is_silent_and_unsigned_values_keep_their_order(group):
    for op, values, expected in [
        ("sum", np.float16([60000, -60000]), [np.inf, -np.inf]),
        ("sum", np.full(200, 100, "int8"), np.int64(100 * group.size).astype("int8")),
        ("sum", np.full(200, 40000, "uint16"), 40000 * group.size % 65536),
        *(("max", np.full(200, ~kind(0) if group.rank else 1, kind), ~kind(0)) for kind in (np.uint8, np.uint64)),
    ]:
        if group.backend != "nccl" or values.dtype != "uint16":  # which would compile two kernels
            group.all_reduce(address := put(group, values), op).wait()
            assert_holds(address, expected)


@at_one_size
def padding_stays_zero(group):
    shape = (2, 3, 2, 2)
    arrays = everyone(group, shape)
    for op, dirty in (("prod", False), ("sum", True), ("max", True)):
        address = blank(group, shape, format="NC1HWC0")
        image = tiled(arrays[group.rank])
        image[..., 3:] = 7 * (dirty and group.rank == 0)
        address.write_bytes(image) if dirty else address.sync_host_to_device(arrays[group.rank])
        group.broadcast(copy := address if group.rank == 0 else blank(group, shape, format="NC1HWC0"), 0)
        if group.rank:
            assert copy.read_bytes() == tiled(arrays[0]).tobytes()
        group.all_reduce(address, op)
        np.testing.assert_array_equal(np.frombuffer(address.read_bytes(), "float32"), tiled(reduced(op, arrays)).flat)
    for format in ("NHWC", "FRACTAL_Z", "FRACTAL_NZ"):
        group.all_reduce(address := put(group, arrays[group.rank], format))
        assert address.read_bytes() == put(group, reduced("sum", arrays), format).read_bytes()


def split_and_join(group, shape, dtype, format):
    root = group.size // 2
    arrays = everyone(group, shape, dtype)
    whole, own = np.concatenate(arrays), put(group, arrays[group.rank], format)
    gathered, at_root = (blank(group, whole.shape, dtype, format) for _ in range(2))
    back, summed, copy = (blank(group, shape, dtype, format) for _ in range(3))
    group.all_gather(gathered, own)
    group.gather(own, at_root if group.rank == root else None, root)
    group.scatter(back, at_root if group.rank == root else None, root)
    group.reduce_scatter(summed, gathered, "max")
    group.broadcast(own if group.rank == root else copy, root)
    assert_holds(gathered, whole)
    assert_holds(at_root, whole if group.rank == root else np.zeros_like(whole))
    assert_holds(back, arrays[group.rank])
    assert_holds(summed, arrays[group.rank])
    assert_holds(own if group.rank == root else copy, arrays[root])


@check
def splitting_and_joining(group):
    split_and_join(group, (2, 5), "int16", "DefaultFormat")
    split_and_join(group, (2, 3, 2, 2), "float32", "NC1HWC0")
    split_and_join(group, (0, 3), "float32", "DefaultFormat")


@at_one_size
def splitting_nibbles_and_permuted_rows(group):
    split_and_join(group, (1, 6), "int4", "DefaultFormat")
    split_and_join(group, (1, 3, 2, 2), "float32", "NHWC")


@check
def lists_stacks_and_scalars(group):
    shape = (3, 5, 1, 1)
    arrays = everyone(group, shape)
    pieces = [blank(group, shape, format="FRACTAL_Z") for _ in arrays]
    group.all_gather(pieces, put(group, arrays[group.rank], "FRACTAL_Z"))
    group.reduce_scatter(own := blank(group, shape, format="FRACTAL_Z"), pieces)
    group.all_gather(stack := blank(group, (group.size, *shape)), put(group, arrays[group.rank]))
    group.all_gather(numbers := blank(group, (group.size,), "int64"), put(group, np.int64(group.rank)))
    for piece, array in zip(pieces, arrays):
        assert_holds(piece, array)
    assert_holds(own, group.size * arrays[group.rank])
    assert_holds(stack, np.stack(arrays))
    assert_holds(numbers, np.arange(group.size))


@check
def uneven_all_to_all(group):
    def block(src, dst):
        return values(src * 10 + dst, ((src + 2 * dst) % 3, 3, 1, 2))

    sent = [block(group.rank, dst) for dst in range(group.size)]
    due = [block(src, group.rank) for src in range(group.size)]
    for format in ("DefaultFormat", "NC1HWC0"):
        output = blank(group, np.concatenate(due).shape, format=format)
        group.all_to_all(output, put(group, np.concatenate(sent), format), map(len, due), map(len, sent))
        assert_holds(output, np.concatenate(due))
    group.all_to_all(outputs := [blank(group, array.shape) for array in due], [put(group, array) for array in sent])
    for output, array in zip(outputs, due):
        assert_holds(output, array)


@check
def an_output_may_overlap_its_input(group):
    arrays = everyone(group, (group.size, 4))
    address = put(group, arrays[group.rank])
    group.all_to_all(address, address)
    assert_holds(address, [array[group.rank] for array in arrays])
    group.all_gather(address, address.view((1, 4), offset=16 * group.rank))
    assert_holds(address, [array[rank] for rank, array in enumerate(arrays)])


@check
def a_blank_address_counts_as_zeros(group):
    put(group, np.full(64, 9, "float32")).free()  # for the pool to hand out again
    group.all_reduce(total := put(group, np.ones(64, "float32")) if group.rank else blank(group, 64))
    group.broadcast(copy := put(group, np.ones(64, "float32")) if group.rank else blank(group, 64), 0)
    assert_holds(total, group.size - 1)
    assert_holds(copy, 0)


@at_one_size
def tensors_of_several_windows(group):
    count, (after, before) = 600_001, neighbours(group)
    for dtype in ("float32", "float16"):
        arrays = everyone(group, count, dtype)
        own, copy, joined = (
            put(group, arrays[group.rank]),
            blank(group, count, dtype),
            blank(group, count * group.size, dtype),
        )
        group.all_gather(joined, own)
        with group.grouped():
            group.send(own, after)
            group.recv(copy, before)
        assert_holds(copy, arrays[before])
        group.reduce_scatter(copy, joined)
        assert_holds(copy, group.size * arrays[group.rank])
        group.broadcast(joined, 0)
        group.all_reduce(own)
        assert np.array_equal(joined, np.concatenate(arrays))
        assert np.array_equal(own, sum(arrays))


@of_several
def messages_whole_and_in_part(group):
    after, before = neighbours(group)
    arrays = everyone(group, (2, 3, 2, 2))
    whole, part = blank(group, (2, 3, 2, 2), format="NC1HWC0"), put(group, np.full((3, 4), 9, "float32"))
    sends = [
        functools.partial(group.send, put(group, arrays[group.rank], "NC1HWC0"), after),
        functools.partial(group.send, put(group, arrays[group.rank]), after, offset=19),
    ]
    receives = [functools.partial(group.recv, whole, before), lambda: group.recv(part, before, offset=2, count=5)]
    if group.rank == 0:  # one end may group what the other does not
        with group.grouped():
            for send in sends:
                send()
    for call in receives + sends * (group.rank > 0):
        call()
    assert_holds(whole, arrays[before])
    assert_holds(part, np.r_[9, 9, arrays[before].flat[19:], [9] * 5].reshape(3, 4))
    if group.backend == "mpi":  # where a ring needs no block
        group.send(put(group, values(group.rank, 100_000)), after)
        group.recv(large := blank(group, 100_000), before)
        assert_holds(large, values(before, 100_000))


@of_several
def a_block_may_receive_the_answer_to_what_it_sends(group):
    if group.backend != "mpi":
        return
    after, before = neighbours(group)
    first, second = (put(group, values(group.rank + number, 5)) for number in (0, 10))
    if group.rank == 0:
        with group.grouped():
            group.recv(answer := blank(group, 5), before)
            group.send(first, after)
            group.send(second, after)
        assert_holds(answer, values(10, 5))
        return
    if group.rank == 1:
        group.recv(first, before)
    group.recv(second, before)
    group.send(second, after).wait()


@of_several
def a_barrier_waits_for_the_last_rank(group):
    with group.split(0) as side:
        task = None if group.rank == 0 else group.barrier()
        assert task is None or still_running(task)
        side.barrier().wait()
        (task or group.barrier()).wait()


@check
def subgroups(group):
    with group.split(group.rank % 2, -group.rank) as half:
        members = list(range(group.rank % 2, group.size, 2))[::-1]
        assert (half.rank, half.size, half.device) == (members.index(group.rank), len(members), group.device)
        half.all_gather(seen := blank(group, half.size, "int64"), put(group, np.int64(group.rank)))
    assert_holds(seen, members)
    with pytest.raises(devaddr.StateError, match="closed"):
        half.barrier()
    rest = group.split(None if group.rank == 0 else 5)
    assert rest is None if group.rank == 0 else rest.size == group.size - 1
    if rest:
        rest.close()


@check
def a_block_is_one_operation(group):
    shapes = [(number % 5, 3) for number in range(40)]
    batch = devaddr.batch_to_device([values(group.rank, shape) for shape in shapes], group.device).wait()
    large, copy = put(group, values(group.rank, 70_000)), put(group, values(group.rank, 3))
    called = threading.Event()
    with group.grouped() as task:
        tasks = [group.all_reduce(address, "max" if number % 4 else "sum") for number, address in enumerate(batch)]
        with group.grouped():
            group.all_reduce(large)
        group.broadcast(copy, 0).add_done_callback(lambda _: called.set())
        assert not task.done()
        with pytest.raises(devaddr.StateError, match="after the block"):
            task.wait()
    assert task.wait() is None and all(each.done() for each in tasks) and called.wait(PATIENCE)
    for number, (address, shape) in enumerate(zip(batch, shapes)):
        assert_reduced(address, "max" if number % 4 else "sum", everyone(group, shape))
    assert_reduced(large, "sum", everyone(group, 70_000))
    assert_holds(copy, values(0, 3))


@check
def a_block_never_waits_for_itself(group):
    async def within():
        with group.grouped() as task:
            await asyncio.wait_for(task, PATIENCE)

    with pytest.raises(devaddr.StateError, match="after the block"):
        asyncio.run(within())
    own, other = group.device.stream(), group.device.stream()
    with group.grouped(stream=own) as task:
        own.wait(group.barrier())
    with pytest.raises(devaddr.StateError, match="after the block"):
        task.wait(PATIENCE)
    with group.grouped() as task:
        other.wait(group.barrier())
    task.wait(PATIENCE)


@check
def a_block_that_raises_issues_nothing(group):
    address = put(group, values(group.rank, 3))
    with pytest.raises(KeyError), group.grouped():
        task = group.all_reduce(address)
        raise KeyError
    with pytest.raises(devaddr.StateError, match="none of its calls"):
        task.wait()
    with pytest.raises(devaddr.ArgumentError, match="same memory"), group.grouped():
        group.all_reduce(address)
        group.all_reduce(address.view(1, offset=4))
    with group.grouped() as empty:
        pass
    assert empty.done()
    assert_holds(address, values(group.rank, 3))


@check
def the_storage_orders_it_and_keeps_it_alive(group):
    arrays, address, joined = everyone(group, 5), blank(group, 5), blank(group, 5 * group.size)
    with held_stream(group.device) as stream:
        address.async_host_to_device(arrays[group.rank], stream=stream)
        first = group.all_reduce(address, stream=group.device.stream())
        second = group.barrier()  # on another stream, yet after the first
        group.all_gather(joined, address)
        read = joined.async_device_to_host()
        address.free()
        del address
        gc.collect(0)
        put(group, np.full(5, 99, "float32"))
        assert still_running(first) and not second.done() and not read.done()
    np.testing.assert_array_equal(read.wait(), np.tile(sum(arrays), group.size))
    with held_stream(group.device) as stream:
        task = group.barrier(stream=stream)
        assert still_running(task)

    async def finish():
        return await task

    assert asyncio.run(finish()) is None


@check
def an_offloaded_address_comes_back(group):
    arrays = everyone(group, 300)
    for tier in ("host", "file"):
        address, joined = put(group, arrays[group.rank]), put(group, np.ones(300 * group.size, "float32"))
        address.offload(tier)
        joined.offload(tier).wait()
        group.all_reduce(address)
        group.all_gather(joined, address).wait()
        assert (address.location, joined.location) == ("device", "device")
        address.offload(tier).wait()  # the copy from before the reduction must not count
        assert_holds(address, sum(arrays))
        assert_holds(joined, np.tile(sum(arrays), group.size))


@check
def ranks_may_keep_their_data_on_different_devices(group):
    arrays = everyone(group, 9)
    address = DeviceAddress.from_host(arrays[group.rank], device=group.device if group.rank % 2 else "cpu")
    group.all_reduce(address)
    assert_holds(address, sum(arrays))


@of_several
def disagreement_is_named_on_every_rank(group):
    last = group.size - 1
    odd, others = group.rank == last, f"rank{'s' * (last > 1)} {', '.join(map(str, range(last)))}"
    shape = (2, 16, 1, 2)
    own = put(group, values(group.rank, shape))
    for call, field, usual, unusual in [
        (lambda: group.all_reduce(blank(group, (32, 2))), "shape", "(2, 16, 1, 2)", "(32, 2)"),
        (lambda: group.all_reduce(blank(group, shape, "int32")), "dtype", "float32", "int32"),
        (lambda: group.all_reduce(blank(group, shape, format="NC1HWC0")), "format", "DefaultFormat", "NC1HWC0"),
        (lambda: group.all_reduce(own, "max"), "op", "sum", "max"),
        (lambda: group.broadcast(own, 0), "operation", "all_reduce", "broadcast"),
        (group.barrier, "operation", "all_reduce", "barrier"),
    ]:
        with pytest.raises(MismatchError) as caught:
            (call() if odd else group.all_reduce(own)).wait()
        assert f"{field} is {usual} on {others} but {unusual}" in str(caught.value)
        assert str(caught.value).endswith(f"on rank {last}")
    with pytest.raises(MismatchError, match=f"root is 0 on {others} but 1 on rank {last}"):
        group.broadcast(own, int(odd)).wait()
    with pytest.raises(MismatchError, match=f"grouped operations is 1 on {others} but 2"):
        with group.grouped() as task:
            for _ in range(1 + odd):
                group.all_reduce(blank(group, 1))
        task.wait()
    with pytest.raises(MismatchError, match=rf"rank 0 sends shape \(1,\) but rank {last} expects shape \(2,\)"):
        sizes = [2, 0] + [1] * (last - 1) if odd else None
        group.all_to_all(blank(group, group.size), blank(group, group.size), sizes).wait()
    if group.rank in (0, last):
        with pytest.raises(MismatchError, match=f"rank 0 sends dtype float32 but rank {last} expects dtype int32"):
            (group.recv(blank(group, shape, "int32"), 0) if odd else group.send(own, last)).wait()
        if group.backend == "nccl":  # over MPI, each may still receive
            for call in (group.send, group.recv):
                with pytest.raises(MismatchError, match=f"ranks 0, {last} both call {call.__name__}"):
                    call(blank(group, 1), last - group.rank).wait()
    group.all_reduce(own)  # nothing was changed, and the group goes on
    assert_holds(own, sum(everyone(group, shape)))
