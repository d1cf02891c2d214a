"""Takes several calls of one network through its layers together, so that each layer is loaded only once.

A call is paused when it comes to a layer. It is paused again at the layer's experts, which then take the
tokens of many calls in one run: alone, a short text gives each expert too few to repay reading its weights.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from greenlet import getcurrent, greenlet

from stages.lib.models.wrapping import wrapped

Result = TypeVar("Result")
_ENOUGH_TOKENS = 4096
"""Once so many tokens wait for experts, they are run. This bounds what the paused calls hold."""


class _Routed(NamedTuple):
    """Tokens that wait for a module of experts. Each of its arguments has a row for each token."""

    experts: Callable[..., torch.Tensor]
    arguments: tuple[torch.Tensor, ...]


def run_in_lockstep(
    calls: Iterable[Callable[[], Result]],
    layers: torch.nn.ModuleList,
    resident: Callable[[torch.nn.Module], AbstractContextManager[None]],
) -> list[Result]:
    """Return the calls' results. They take each step in their order, and finish one at a time."""
    scheduler = getcurrent()

    def pause(index: int, *_: object) -> None:
        scheduler.switch(index)

    def pool(experts: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
        is_by_token = not kwargs and all(torch.is_tensor(each) and each.ndim == 2 for each in args)
        return scheduler.switch(_Routed(experts, args)) if is_by_token else experts(*args, **kwargs)

    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_pre_hook(partial(pause, index), prepend=True))
        for module in layers.modules():
            if hasattr(module, "has_gate"):  # transformers gives this to every module of its usual experts.
                stack.enter_context(wrapped(module, pool))
        calls_in_step = _Calls(calls)
        while (turn := calls_in_step.next_layer()) is not None:
            with resident(layers[turn]):
                calls_in_step.run_layer(turn)
    return calls_in_step.results()


class _Calls:
    """A paused call has given a layer's index or its routed tokens, and a finished one its result."""

    def __init__(self, calls: Iterable[Callable[[], Any]]) -> None:
        self._given = {(running := greenlet(call)): running.switch() for call in calls}
        self._routed: dict[greenlet, _Routed] = {}

    def next_layer(self) -> int | None:
        return min((index for running, index in self._given.items() if not running.dead), default=None)

    def results(self) -> list[Any]:
        return list(self._given.values())

    def run_layer(self, index: int) -> None:
        for running in [each for each, given in self._given.items() if not each.dead and given == index]:
            self._resume(running)
            if sum(len(each.arguments[0]) for each in self._routed.values()) >= _ENOUGH_TOKENS:
                self._run_experts()
        self._run_experts()

    def _resume(self, running: greenlet, *outputs: torch.Tensor) -> None:
        if isinstance(given := running.switch(*outputs), _Routed):
            self._routed[running] = given
        else:
            self._given[running] = given

    def _run_experts(self) -> None:
        while self._routed:
            experts = next(iter(self._routed.values())).experts
            waiting = [running for running, each in self._routed.items() if each.experts is experts]
            arguments = [self._routed.pop(running).arguments for running in waiting]
            outputs = experts(*map(torch.cat, zip(*arguments, strict=True)))
            for running, own in zip(
                waiting, outputs.split([len(each[0]) for each in arguments]), strict=True
            ):
                self._resume(running, own)
