"""Hold the ctypes binding of NCCL against the real nccl.h and the real library. It needs no GPU.

Usage: check_nccl.py DIRECTORY, which has include/nccl.h; its lib/ must be where the loader looks.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

from devaddr.backends.cuda import nccl

PRELUDE = """
#include <cstddef>
#include <type_traits>
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#include <nccl.h>

// A type as the calling convention sees it. Handles and buffers are opaque; other pointers keep their target.
template <class T> struct Abi { using type = std::conditional_t<std::is_enum_v<T>, int, T>; };
template <class T> using abi = typename Abi<std::remove_cv_t<T>>::type;
template <class T> struct Abi<T*> { using type = abi<T>*; };
template <> struct Abi<ncclComm_t> { using type = void*; };
template <> struct Abi<cudaStream_t> { using type = void*; };
template <class R, class... A> struct Abi<R(A...)> { using type = abi<R>(abi<A>...); };
constexpr ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
"""
NAMES = {
    ctypes.c_int: "int",
    ctypes.c_uint: "unsigned",
    ctypes.c_size_t: "size_t",
    ctypes.c_void_p: "void*",
    ctypes.c_char_p: "char*",
    nccl.UniqueId: "ncclUniqueId",
    nccl.Config: "ncclConfig_t",
}


def spelled(ctype):
    return NAMES.get(ctype) or f"{spelled(ctype._type_)}*"


def claims(version):
    for table, result in ((nccl.FUNCTIONS, "int"), (nccl.EXPLANATIONS, "char*")):
        for name, arguments in table.items():
            yield f"std::is_same_v<abi<decltype({name})>, {result}({', '.join(map(spelled, arguments))})>"
    for name, code in (nccl.OPS | nccl.TYPES).items():
        yield f"nccl{name.capitalize()} == {code}"
    ours = nccl.Config.nonblocking()
    for field, ctype in nccl.Config._fields_:
        yield f"offsetof(ncclConfig_t, {field}) == {getattr(nccl.Config, field).offset}"
        yield f"std::is_same_v<abi<decltype(ncclConfig_t::{field})>, {spelled(ctype)}>"
        if field not in ("size", "version", "blocking"):
            yield f"defaults.{field} == {getattr(ours, field) or 'nullptr'}"
    yield f"sizeof(ncclUniqueId) == {ctypes.sizeof(nccl.UniqueId)}"
    yield f"ncclSuccess == {nccl.SUCCESS} && ncclInProgress == {nccl.IN_PROGRESS}"
    yield f"NCCL_SPLIT_NOCOLOR == {nccl.NO_COLOR}"
    yield f"NCCL_VERSION(2, 18, 0) == {nccl.OLDEST} && NCCL_VERSION_CODE == {version}"


library = nccl.library()  # which looks up every symbol
library.ncclGetVersion(ctypes.byref(version := ctypes.c_int()))
assert "invalid argument" in nccl.explain(4)
checks = [f"static_assert({claim});" for claim in claims(version.value)]
with tempfile.TemporaryDirectory() as stubs:
    for header in ("cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"):
        Path(stubs, header).touch()
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{stubs}", f"-I{sys.argv[1]}/include", "-xc++", "-"]
    subprocess.run(command, input="\n".join([PRELUDE, *checks]), text=True, check=True)
print(f"NCCL {version.value}: every symbol is there, and {len(checks)} claims about nccl.h hold")
