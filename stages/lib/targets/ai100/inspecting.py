"""Opens an AI 100 program for validation. A compiled binary cannot be edited, so the host runs its graph."""

from functools import partial

from stages.lib.runtime.bundle import Part
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.shared.host import HostSession
from stages.lib.targets.shared.inspecting import inspect_graph


def open_inspected(part: Part, options: RunOptions, inspection: Inspection) -> InspectedProgram:
    on_host = partial(HostSession, part.folder, options)
    return inspect_graph(part, inspection, on_host, norms=["CustomRMSNorm"])
