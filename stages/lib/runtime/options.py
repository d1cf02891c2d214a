"""Declares the options for running and for timing a program."""

from dataclasses import dataclass
from typing import get_args

from stages.errors import InputError
from stages.lib.parts import Speculation
from stages.lib.sizes import parse_size

SHORT_PROMPT = DEFAULT_BENCH_TOKENS = 32
MOST_SLOTS, LONGEST_CONTEXT = 4096, 1 << 24


@dataclass(frozen=True)
class RunOptions:
    """Says where a program runs. None of this changes what is built."""

    threads: int | None = None
    """None uses every core that the process may run on."""
    device_ids: tuple[int, ...] = ()
    sdk_root: str = ""
    """The folder of the vendor's SDK. If this is empty, the target looks in its usual one."""
    part_device_ids: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """These programs have devices of their own, as in `(("decode", (1,)),)`."""
    kernels: str = "auto"
    """The kernels that the host runs, for a target that has a choice of them."""
    state_memory: str | int | None = None
    """The most host memory for state, in bytes or as a size such as `2GB`. None follows the machine."""
    ctx_len: int | None = None
    """This and `slots` replace the sizes that a program was built with, where it can be resized."""
    slots: int | None = None
    speculation: Speculation | None = None
    """How to guess tokens ahead. None is the method that the program was built with."""

    def __post_init__(self) -> None:
        sizes = {
            "ctx_len": (self.ctx_len, 2, LONGEST_CONTEXT),
            "full_batch_size": (self.slots, 1, MOST_SLOTS),
        }
        for name, (value, least, most) in sizes.items():
            if value is not None and not (type(value) is int and least <= value <= most):
                raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most}.")
        if self.speculation not in (None, *(methods := get_args(Speculation))):
            raise InputError(f"speculation is {self.speculation!r}. Give one of {', '.join(methods)}.")
        if self.state_bytes == 0:
            raise InputError("hw.state_memory is 0. Give a size such as 2GB, or null to follow the machine.")

    @property
    def state_bytes(self) -> int | None:
        try:
            return None if self.state_memory is None else parse_size(str(self.state_memory))
        except InputError as error:
            raise InputError(f"hw.state_memory: {error}") from error

    def devices(self, part: str) -> tuple[int, ...]:
        """Return the devices that were named for one part."""
        return dict(self.part_device_ids).get(part, self.device_ids)


@dataclass(frozen=True)
class BenchOptions:
    """Says how often a program is timed, and over how many tokens."""

    warmup: int = 1
    repeats: int = 3
    max_new_tokens: int | None = None
    """None is 32, or half of a context too small for that."""
    prompt_tokens: int | None = None
    """The length of the one prompt to time. None times a short one, and one that fills the context."""

    def __post_init__(self) -> None:
        # The first token comes from prefill, so it takes a second to time decoding.
        for name, least in {"warmup": 0, "repeats": 1, "max_new_tokens": 2}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give {least} or more.")

    def lengths(self, ctx_len: int) -> tuple[int, dict[str, int]]:
        """Return the number of tokens to generate, and the length of each prompt by its name."""
        new_tokens = self.max_new_tokens or max(2, min(DEFAULT_BENCH_TOKENS, ctx_len // 2))
        if (room := ctx_len - new_tokens) < 1:
            raise InputError(
                f"ctx_len is {ctx_len}, which leaves no room for a prompt before {new_tokens} new tokens. "
                "Raise it, or lower --max-new-tokens."
            )
        if self.prompt_tokens:
            return new_tokens, {"given": min(self.prompt_tokens, room)}
        return new_tokens, {"short": min(SHORT_PROMPT, room), "full": room}
