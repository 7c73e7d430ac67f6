"""The two ways in which an operation fails because of the other ranks."""

from devaddr.errors import Error


class MismatchError(Error, ValueError):
    """Ranks called different operations, or on different tensors. The group can go on."""


class CommunicationError(Error, RuntimeError):
    """An engine is missing or has failed, or a rank is dead or late. The group cannot go on."""
