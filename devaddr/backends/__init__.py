"""The protocol that a kind of device implements, and how to add one. See docs/backends.md."""

from devaddr.backends.discovery import register
from devaddr.backends.protocol import PROTOCOL, Backend, Position
from devaddr.public import publish as _publish

__all__ = ["PROTOCOL", "Backend", "Position", "register"]

_publish(globals())
