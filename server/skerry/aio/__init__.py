"""Skerry for asyncio: the same methods, awaitable. Cancelling a task stops its work."""

from skerry.aio.local import load
from skerry.aio.model import AsyncModel
from skerry.aio.remote import connect

__all__ = ["AsyncModel", "connect", "load"]
