"""oneDNN's reorder as a peer, through its C API."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import string
from contextlib import ExitStack
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache

from devaddr.cli.bench.measure import Call
from devaddr.cli.bench.peers import BLOCK, Blocking
from devaddr.dtypes import Array
from devaddr.errors import Error

_LIBRARY = "libdnnl.so.3"
# PyPI's build does not say where the libraries that it needs are. Each comes before those that need it.
_NEEDED = ("libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so", "libtbb.so.12", "libsycl.so.9")
_DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int8": 5, "uint8": 6, "float64": 7, "float8_e4m3fn": 10}
_CPU, _IN_ORDER, _UNIMPLEMENTED, _FROM, _TO, _MAX_RANK, _MAX_TAGS = 1, 1, 3, 1, 17, 12, 2048
# tbb::global_control has no C API: these are what its constructor and its destructor call.
_TBB_LIMIT = "_ZN3tbb6detail2r16createERNS0_2d114global_controlE"
_TBB_UNLIMIT = "_ZN3tbb6detail2r17destroyERNS0_2d114global_controlE"


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


@cache
def load() -> OneDnn | None:
    """The system's library, else PyPI's, else None."""
    try:
        return OneDnn(ctypes.CDLL(_LIBRARY))
    except OSError:
        pass
    try:
        files = importlib.metadata.files("onednn") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    for path in (os.path.normpath(str(file.locate())) for file in files if file.name == _LIBRARY):
        folder = os.path.dirname(path)
        # That build reaches even the CPU through SYCL, and its own OpenCL driver is not registered.
        os.environ.setdefault("OCL_ICD_FILENAMES", os.path.join(folder, "libintelocl.so"))
        for name in _NEEDED:
            ctypes.CDLL(os.path.join(folder, name))
        return OneDnn(ctypes.CDLL(path))
    return None


class OneDnn:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.dnnl_fmt_tag2str.restype = ctypes.c_char_p
        self._tags = {library.dnnl_fmt_tag2str(tag).decode(): tag for tag in range(_MAX_TAGS)}
        self._engine, self._stream = c_void_p(), c_void_p()
        self._call("engine_create", byref(self._engine), _CPU, c_size_t(0))
        self._call("stream_create", byref(self._stream), self._engine, _IN_ORDER)

    def reorder(
        self, stack: ExitStack, blocking: Blocking, logical: Array, packed: Array, packing: bool, threads: int
    ) -> Call:
        """A call that works until `stack` closes. If oneDNN cannot do the job, an `Error`."""
        if not (logical.flags.c_contiguous and packed.flags.c_contiguous):
            raise Error("only dense arrays are given to it")
        self._limit(stack, threads)

        def create(kind: str, function: str, *args: object) -> c_void_p:
            handle = c_void_p()
            self._call(function, byref(handle), *args)
            stack.callback(self._call, f"{kind}_destroy", handle)
            return handle

        def describe(array: Array, tag: int) -> tuple[c_void_p, c_void_p]:
            if array.dtype.name not in _DTYPES:
                raise Error(f"no {array.dtype.name}")
            dims, dtype = (c_int64 * _MAX_RANK)(*logical.shape), _DTYPES[array.dtype.name]
            layout = create("memory_desc", "memory_desc_create_with_tag", logical.ndim, dims, dtype, tag)
            return layout, create("memory", "memory_create", layout, self._engine, c_void_p(array.ctypes.data))

        plain = describe(logical, self._tags[string.ascii_lowercase[: logical.ndim]])
        blocked = describe(packed, self._tag(blocking, logical.shape))
        (src_layout, src), (dst_layout, dst) = (plain, blocked) if packing else (blocked, plain)
        sides = src_layout, self._engine, dst_layout, self._engine
        plan = create("primitive_desc", "reorder_primitive_desc_create", *sides, None)
        primitive = create("primitive", "primitive_create", plan)
        arguments = (_Argument * 2)(_Argument(_FROM, src), _Argument(_TO, dst))

        def execute() -> None:
            self._call("primitive_execute", primitive, self._stream, len(arguments), arguments)
            self._call("stream_wait", self._stream)

        return execute

    def _tag(self, blocking: Blocking, shape: tuple[int, ...]) -> int:
        """A tag spells the axes from the outermost: "aBcd16b" has blocks of b, and then 16 within each."""
        axes: list[str] = []
        for axis, letter in enumerate(string.ascii_lowercase[: len(shape)]):
            axes += [letter.upper(), f"{BLOCK}{letter}"] if axis in blocking.blocked else [letter]
        name = "".join(axes[axis] for axis in blocking.order)
        for letter, size in zip(string.ascii_lowercase, shape):
            if name not in self._tags and size % BLOCK == 0:  # whole blocks side by side are a plain axis
                name = name.replace(f"{letter.upper()}{BLOCK}{letter}", letter)
        if name not in self._tags:
            raise Error(f"no layout {name}")
        return self._tags[name]

    def _limit(self, stack: ExitStack, threads: int) -> None:
        if hasattr(self._library, _TBB_LIMIT):
            control = (c_size_t * 3)(threads, 0, 0)  # the value, a reserved word, max_allowed_parallelism
            self._library[_TBB_LIMIT](control)
            stack.callback(self._library[_TBB_UNLIMIT], control)
        elif hasattr(self._library, "omp_set_num_threads"):
            self._library.omp_set_num_threads(threads)

    def _call(self, function: str, *args: object) -> None:
        if status := getattr(self._library, f"dnnl_{function}")(*args):
            raise Error("not implemented" if status == _UNIMPLEMENTED else f"dnnl_{function} gave status {status}")
