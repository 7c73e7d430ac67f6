"""Checkpoints as addresses: opened lazily, loaded with a conversion, and saved."""

from devaddr.weights.loading import load_weights
from devaddr.weights.opening import open_weights
from devaddr.weights.saving import save_weights

__all__ = ["load_weights", "open_weights", "save_weights"]
