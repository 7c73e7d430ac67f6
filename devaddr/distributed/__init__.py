"""Collectives on addresses, over MPI and NCCL. Neither is loaded before `init` needs it."""

from devaddr.distributed.errors import CommunicationError, MismatchError
from devaddr.distributed.group import ProcessGroup
from devaddr.distributed.launch import init
from devaddr.public import publish as _publish

__all__ = ["CommunicationError", "MismatchError", "ProcessGroup", "init"]

_publish(globals())
