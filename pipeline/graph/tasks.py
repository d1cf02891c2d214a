"""The released home of `Task`, which a user's own stage imports."""

from stages.tasks import Task

__all__ = ["Task"]
