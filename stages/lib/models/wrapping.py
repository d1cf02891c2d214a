"""Puts a function around a module's forward, or another of its methods, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def wrapped(module: torch.nn.Module, wrapper: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """Have `wrapper` called with the module's own method, followed by that method's arguments."""
    setattr(module, method, partial(wrapper, getattr(module, method)))
    try:
        yield
    finally:
        delattr(module, method)
