"""A double-buffered input pipeline: the next batch is loaded and uploaded while this one is used.

Nothing here orders the two streams. An upload waits for the step that still reads its address, and
a step waits for the upload, because each address knows the work that is pending on it.
"""

import numpy as np

import devaddr
from devaddr import DeviceAddress

BATCH, CHANNELS, SIDE, STEPS = 4, 3, 16, 6


class Slot:
    """Pinned memory for a batch as the loader makes it, and an address as the model wants it."""

    def __init__(self, device):
        self.pixels = device.pinned_empty((BATCH, SIDE, SIDE, CHANNELS), "uint8")
        self.address = DeviceAddress((BATCH, CHANNELS, SIDE, SIDE), "float16", "NC1HWC0", device=device)
        self.upload = None

    def fill(self, step, stream):
        if self.upload:
            self.upload.wait()  # until then, `pixels` is read-only
        self.pixels[...] = step  # a real loader decodes images into it
        self.upload = self.address.async_host_to_device(self.pixels, host_format="NHWC", stream=stream, hold=True)


def batches(device):
    """Yield each batch on the device, with the upload of the next one under way."""
    slots, stream = [Slot(device), Slot(device)], device.stream()
    slots[0].fill(0, stream)
    for step in range(STEPS):
        if step + 1 < STEPS:
            slots[(step + 1) % 2].fill(step + 1, stream)
        yield slots[step % 2].address


def main():
    device = devaddr.device()
    compute = device.stream()
    # A read stands in for the model, whose kernels would get the batch from `batch.use(compute, "r")`.
    outputs = [batch.async_device_to_host(stream=compute) for batch in batches(device)]
    for step, output in enumerate(outputs):
        print(f"step {step}: mean {np.mean(output.wait()):.1f}")


if __name__ == "__main__":
    main()
