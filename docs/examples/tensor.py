"""An eager tensor class with autograd, which trains an MLP: tensor.py [STEPS].

It trains with its data in NumPy arrays and in addresses, and prints the losses and the time of each.
"""

import math
import sys
import time

import numpy as np
from tensor_kernels import NUMPY, launch_on_cpu, launch_on_cuda

import devaddr
from devaddr import DeviceAddress


class Arrays:
    """Storage in bare NumPy arrays."""

    def upload(self, values):
        return np.array(values, np.float32)

    def transpose(self, data):
        return data.T

    def run(self, kernel, shape, a, b):
        out = np.empty(shape, np.float32)
        NUMPY[kernel](a, b, out=out)
        return out


class Addresses:
    """Storage in devaddr. Nothing here waits: kernels follow uploads, and operands may be dropped before they run."""

    def __init__(self, device):
        self.device, self.stream = device, device.stream()
        self.launch = launch_on_cpu if device == "cpu" else launch_on_cuda

    def upload(self, values):
        address = DeviceAddress.empty(np.shape(values), "float32", device=self.device)
        address.async_host_to_device(values, stream=self.stream)
        return address

    def transpose(self, data):
        return data.permute(1, 0)

    def run(self, kernel, shape, a, b):
        out = DeviceAddress.empty(shape, "float32", device=self.device)
        with devaddr.use(self.stream, reads=(a, b), writes=(out,)) as pointers:
            self.launch(self.stream, kernel, pointers, (a, b, out))
        return out


class Tensor:
    """`inputs` pairs each tensor that this one was made from with the function that takes a gradient back to it."""

    def __init__(self, storage, data, trained=False):
        self.storage, self.data, self.shape, self.trained = storage, data, data.shape, trained
        self.inputs = ()

    def apply(self, kernel, other, shape=None):
        return Tensor(self.storage, self.storage.run(kernel, shape or self.shape, self.data, other.data))

    def made_from(self, *inputs):
        self.inputs = [(tensor, backward) for tensor, backward in inputs if tensor.trained or tensor.inputs]
        return self

    def __getitem__(self, index):
        """Like `T`, a view that takes no gradient."""
        return Tensor(self.storage, self.data[index])

    @property
    def T(self):
        return Tensor(self.storage, self.storage.transpose(self.data))

    def __matmul__(self, other):
        return self.apply("matmul", other, (self.shape[0], other.shape[1])).made_from(
            (self, lambda grad: grad.apply("matmul", other.T, self.shape)),
            (other, lambda grad: self.T.apply("matmul", grad, other.shape)),
        )

    def __add__(self, row):
        return self.apply("add", row).made_from(
            (self, lambda grad: grad), (row, lambda grad: grad.apply("sum_rows", grad, row.shape))
        )

    def relu(self):
        return self.apply("mask", self).made_from((self, lambda grad: grad.apply("mask", self)))

    def half_squared_error(self, target):
        error = self.apply("subtract", target)
        return error.apply("half_dot", error, (1,)).made_from((self, lambda grad: error.apply("multiply", grad)))

    def gradients(self, grad):
        """Yield each trained tensor with its gradient, once for each path that leads to it."""
        if self.trained:
            yield self, grad
        for tensor, backward in self.inputs:
            yield from tensor.gradients(backward(grad))


def train(storage, steps, batch=32, width=128):
    """The loss of each step."""

    def tensor(values, trained=False):
        return Tensor(storage, storage.upload(values), trained)

    random = np.random.default_rng(0)
    weights = [tensor(random.normal(0, 1 / math.sqrt(width), (width, width)), True) for _ in range(3)]
    biases = [tensor(np.zeros(width), True) for _ in range(3)]
    inputs = tensor(random.standard_normal((4 * batch, width), np.float32))
    rate, losses = tensor([0.002]), []
    for step in range(steps):
        x = target = inputs[step % 4 * batch : (step % 4 + 1) * batch]
        for weight, bias in zip(weights[:-1], biases):
            x = (x @ weight + bias).relu()
        loss = (x @ weights[-1] + biases[-1]).half_squared_error(target)
        for parameter, change in list(loss.gradients(rate)):
            parameter.data = parameter.apply("subtract", change).data
        losses.append(loss.data)
    return [np.asarray(loss).item() for loss in losses]


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 500
    storages, results = {"arrays": Arrays(), "addresses": Addresses(devaddr.device())}, {}
    for name in [*storages] * (1 if sys.argv[1:] else 7):  # in turns, and the best time counts
        start = time.perf_counter()
        losses = train(storages[name], steps)
        results.setdefault(name, []).append((time.perf_counter() - start, losses))
    for name, (seconds, losses) in zip(results, map(min, results.values())):
        print(f"{name}: loss from {losses[0]!r} to {losses[-1]!r}, {seconds / steps * 1e6:.0f} µs a step")
