"""Puts a function around a module's forward for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def wrapped(module: torch.nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have `wrapper` called with the module's own forward, followed by that forward's arguments."""
    module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward
