"""An input pipeline: worker processes load batches into shared addresses, and each is uploaded while the last is used.

Nothing here orders the two streams. An upload waits for the step that still reads its address, and
a step waits for the upload, because each address knows the work that is pending on it.
"""

import multiprocessing

import numpy as np

import devaddr
from devaddr import DeviceAddress

BATCH, CHANNELS, SIDE, STEPS, WORKERS = 4, 3, 16, 6, 2
SHAPE = BATCH, CHANNELS, SIDE, SIDE


def load(step):
    """Runs in a worker. Only a handle goes back through the pipe."""
    batch = DeviceAddress.empty(SHAPE, "uint8", "NHWC", shared=True)
    for image in range(BATCH):
        batch[image] = step  # a real loader decodes into `np.from_dlpack(batch[image])`
    return batch


def batches(workers, device):
    """Yield each batch on the device, with the upload of the next one under way."""
    slots, stream = [DeviceAddress(SHAPE, "float16", "NC1HWC0", device=device) for _ in range(2)], device.stream()
    for step, batch in enumerate(workers.imap(load, range(STEPS))):
        slots[step % 2].async_device_to_device(batch, stream=stream)
        if step:
            yield slots[(step - 1) % 2]
    yield slots[(STEPS - 1) % 2]


def main():
    device = devaddr.device()
    compute = device.stream()
    with multiprocessing.get_context("spawn").Pool(WORKERS) as workers:
        # A read stands in for the model, whose kernels would get the batch from `batch.use(compute, "r")`.
        outputs = [batch.async_device_to_host(stream=compute) for batch in batches(workers, device)]
    for step, output in enumerate(outputs):
        print(f"step {step}: mean {np.mean(output.wait()):.1f}")


if __name__ == "__main__":
    main()
