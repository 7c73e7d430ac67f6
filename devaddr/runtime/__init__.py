"""Devices, streams, storage and the order of operations, written once for every backend."""
