"""Train a small network data-parallel. Any number of ranks that divides 256 gives the same weights.

python data_parallel.py alone.npz
mpiexec -n 4 python data_parallel.py together.npz
"""

import sys

import numpy as np

from devaddr import DeviceAddress, batch_to_device, batch_to_host, distributed

SHAPES = {"w1": (8, 32), "b1": (32,), "w2": (32, 1), "b2": (1,)}
STEPS, RATE = 40, 0.1


def loss_and_gradients(weights, x, y):
    w1, b1, w2, b2 = weights
    hidden = np.tanh(x @ w1 + b1)
    error = hidden @ w2 + b2 - y
    d_output = 2 * error / len(x)
    d_hidden = d_output @ w2.T * (1 - hidden**2)
    return np.mean(error**2), x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_output, d_output.sum(0)


def train(group):
    x = np.random.default_rng(0).normal(size=(256, 8))
    y = np.sin(x[:, :1]) + 0.5 * x[:, 1:2]
    x, y = x[group.rank :: group.size], y[group.rank :: group.size]

    # Each rank draws its own weights, and then takes those of rank 0.
    random = np.random.default_rng(1 + group.rank)
    start = [DeviceAddress.from_host(random.normal(0, 0.2, shape), device=group.device) for shape in SHAPES.values()]
    with group.grouped():
        for address in start:
            group.broadcast(address, 0)
    weights = batch_to_host(start).wait()

    for step in range(STEPS):
        results = batch_to_device(loss_and_gradients(weights, x, y), group.device).wait()
        with group.grouped():  # five small reductions, fused into one
            for address in results:
                group.all_reduce(address, "avg")
        loss, *gradients = batch_to_host(results).wait()  # the read waits for the reduction by itself
        weights = [weight - RATE * gradient for weight, gradient in zip(weights, gradients)]
        if group.rank == 0 and step % 13 == 0:
            print(f"step {step}: loss {loss:.6f}")
    return weights


if __name__ == "__main__":
    with distributed.init() as group:
        weights = train(group)
        if group.rank == 0 and len(sys.argv) > 1:
            np.savez(sys.argv[1], **dict(zip(SHAPES, weights)))
