"""Send a batch of images to a device as float16 NC1HWC0, read it back, and check it against NumPy."""

from __future__ import annotations

import argparse

import numpy as np

from devaddr import DeviceAddress, Error
from devaddr.cli.output import print_json, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the default device)")


def run(args: argparse.Namespace) -> None:
    batch = np.random.default_rng(0).standard_normal((2, 3, 224, 224))
    address = DeviceAddress(batch.shape, "float16", "NC1HWC0", device=args.device)
    address.sync_host_to_device(batch)
    back = address.sync_device_to_host(dtype="float32")
    if wrong := np.count_nonzero(back != batch.astype(np.float16)):
        raise Error(f"{wrong} of {batch.size} values came back different from NumPy's cast")
    if args.json:
        facts = {key: getattr(address, key) for key in ("shape", "device_shape", "nbytes")}
        print_json({key: str(getattr(address, key)) for key in ("device", "dtype", "format")} | facts)
        return
    print_table(
        [
            ("host", f"{batch.dtype} {batch.shape} in NCHW"),
            (address.device, f"{address.dtype} {address.device_shape} in {address.format}, {address.nbytes} bytes"),
            ("back", f"{back.dtype} {back.shape} in NCHW, all {back.size} values equal to NumPy's cast"),
        ]
    )
