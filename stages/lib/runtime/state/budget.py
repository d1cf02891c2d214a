"""All the state that a program keeps on the host comes under one budget, `hw.state_memory`."""

import sys

from stages.errors import InputError
from stages.lib.cgroups import usable_memory
from stages.lib.sizes import format_size

NO_BUDGET = sys.maxsize


def default_budget(weight_bytes: int) -> int:
    """Return half of the memory that the weights leave on this machine, or in its container.

    Weights are mapped from their file and may exceed the memory, so they count as 7/8 of it at most.
    """
    memory = usable_memory()
    return max(memory - weight_bytes, memory // 8) // 2


def check_budget(budget: int, needed: int, what: str) -> None:
    """Refuse a program whose budget is less than it needs to serve anything."""
    if needed > budget:
        raise InputError(
            f"The state of {what} takes {format_size(needed)}, and hw.state_memory allows "
            f"{format_size(budget, needed)}. Lower ctx_len, or raise hw.state_memory if the machine has room."
        )
