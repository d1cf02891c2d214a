"""A session is the one interface behind which a program runs, on ONNX Runtime or on a card."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

Tensors = Mapping[str, np.ndarray]


class Session(Protocol):
    """A loaded program. It keeps the layers' states from one run to the next.

    States go by the names of their inputs and hold every slot. Their type and layout are the session's own,
    except that axis 0 is the slot and that keys and values have their positions on `POSITION_AXIS`.

    A session may instead have `pools`, as stages/lib/ir/paging.py describes. It then keeps no state: the
    runtime owns that, and feeds it to each run.

    A session with free shapes and its state on a device may have `device_rows`, a `DeviceRows`.

    A session may have a `sampler`. Its `run` then also takes `draws`, a `Draw` for each of some rows.
    """

    runner: str
    """What runs the program, as a phrase for the user."""
    state_on_host: bool
    """Whether `read_state` gives the session's own arrays, so that copying part of a state is cheap."""

    def run(self, feeds: Tensors, *, fetch_state: bool = False) -> dict[str, np.ndarray]:
        """Run once, and return the outputs that are not retained.

        A program with `full_batch_size` is fed `batch_index`, whatever its target. So is a program with
        free shapes and its state on the host, whenever a run takes only some slots. Those are consecutive.
        `fetch_state` is a hint that `read_state` comes next, which saves a device a second run.
        """

    def read_state(self, names: Collection[str]) -> Tensors:
        """Return the named states. The arrays may be the session's own, so the next run may change them."""

    def write_state(self, states: Tensors) -> None:
        """Replace the given states, and leave the others as they are."""

    def forget_state(self) -> None:
        """Say that no sequence needs the present states, so that a device need not preserve them."""

    def close(self) -> None:
        """Free the program's memory and devices."""


@runtime_checkable
class SharesDevices(Protocol):
    """A session on devices that another program may need too."""

    def why_not_beside(self, other: Session) -> str:
        """Return a clause that says why the two cannot alternate cheaply, or nothing if they can."""


class DeviceRows(Protocol):
    """Copies rows of state within a device, so that snapshots stay there, and runs take no idle rows.

    The rows lie in banks. A run takes the first few rows of one bank, which `batch_index` names.
    """

    bank_rows: int
    spare_bytes: int
    """The device's memory that copies may take."""

    def save(self, row: int, names: Collection[str], length: int | None) -> Mapping[str, Any]:
        """Return copies of a row's first `length` keys and values, or with None of any whole states."""

    def load(self, row: int, copies: Mapping[str, Any]) -> None:
        """Write such copies, or arrays of their shapes, into a row."""


class Pipeline(Session, Protocol):
    """A session that can begin a run before the earlier ones have ended. They take effect in order."""

    runs_in_flight: int
    """How many runs keep all its devices busy."""

    def start(self, feeds: Tensors, *, fetch_state: bool = False) -> Callable[[], Tensors]:
        """Do as `run` does, but return a function that waits for the outputs."""
