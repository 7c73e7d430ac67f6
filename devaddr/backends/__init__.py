"""The protocol that a kind of device implements, and how to add one. See docs/backends.md."""

from devaddr.backends.discovery import register
from devaddr.backends.protocol import PROTOCOL, Backend, Position

__all__ = ["PROTOCOL", "Backend", "Position", "register"]
