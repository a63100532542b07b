"""Writing to a buffer from other processes. `Inbox` and Ray share all but the transport."""

from rlparts.writers.inbox import Inbox
from rlparts.writers.writer import Writer

__all__ = ["Inbox", "Writer"]
