"""What a build sends to the remote cache, and what it can do without when it fetches."""

import threading
from collections.abc import Collection, Mapping
from queue import SimpleQueue

from pipeline.cache.manifest import Manifest
from pipeline.graph.nodes import Node
from pipeline.workspace import Workspace


class Pusher:
    """Pushes in the order given, while later stages run. An interrupted build does not wait for it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._queue = SimpleQueue[tuple[Node, Manifest, bool] | None]()
        self._thread: threading.Thread | None = None

    def push(self, node: Node, manifest: Manifest, *, replace: bool) -> None:
        if self._workspace.remote is None:
            return
        self._queue.put((node, manifest, replace))
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """Wait for all that has been given so far."""
        if self._thread is not None:
            self._queue.put(None)
            self._thread.join()
            self._thread = None

    def _work(self) -> None:
        assert self._workspace.remote
        for node, manifest, replace in iter(self._queue.get, None):
            self._workspace.remote.push(manifest, self._workspace.folder(node), node.label, replace=replace)


def dispensable(
    workspace: Workspace, missing: Collection[Node], offered: Mapping[Node, Manifest], *, runs_programs: bool
) -> set[Node]:
    """The missing nodes whose only part would be to hold others that stand alone, as a real QPC does."""
    holders: set[Node] = set()
    needed = {needed for node in missing if node not in offered for needed in node.needs}
    for member in workspace.alive:
        held = set()
        for node in member.nodes:
            if node.parent is None:
                continue
            held.add(node.parent)
            outcome = workspace.outcomes.get(node)
            manifest = outcome.manifest if outcome else offered.get(node)
            if not (manifest and node.stage.standalone_with in manifest.files):
                needed.add(node.parent)
        holders |= held
        on_host = runs_programs and member.request.card is None
        needed.update(node for node in member.nodes if on_host or node not in held)
    return holders - needed
