"""A runner runs the actions that must be built. The simplest does so in this process, one at a time."""

from typing import Protocol

from pipeline.engine.actions import Action, Outcome
from pipeline.engine.cache.store import Store
from pipeline.engine.execution.producer import Order, Producer


class ActionRunner(Protocol):
    def has_room(self, action: Action) -> bool:
        """Return whether the action may start now. It always may when nothing runs."""

    def start(self, order: Order) -> None:
        """Begin an action whose prerequisites are all in the store."""

    def wait(self) -> tuple[Action, Outcome]:
        """Return the next action that ends. Its artifact is then in the store."""

    def close(self) -> None:
        """Stop whatever still runs."""


class SerialRunner:
    def __init__(self, store: Store) -> None:
        self._producer = Producer(store)
        self._orders: list[Order] = []

    @property
    def is_idle(self) -> bool:
        return not self._orders

    def has_room(self, action: Action) -> bool:
        return self.is_idle

    def start(self, order: Order) -> None:
        self._orders.append(order)

    def wait(self) -> tuple[Action, Outcome]:
        order = self._orders.pop()
        return order.action, self._producer.build(order)

    def close(self) -> None:
        self._orders.clear()
