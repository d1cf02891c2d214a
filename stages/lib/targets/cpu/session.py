"""Opens a CPU program, with our kernels swapped in where they can run."""

from stages.lib.cores import usable_cores
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import Part
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.cpu.kernels.library import choose_kernels
from stages.lib.targets.shared.host import HostSession


def open_on_cpu(part: Part, options: RunOptions, graph: bytes | None = None) -> HostSession:
    """Open the program, or in place of its graph an edited copy."""
    kernels = choose_kernels(options.kernels)
    if kernels.library:
        from stages.lib.targets.cpu.kernels.swap import swap_kernels

        graph = graph or (part.folder / ProgramSpec.read(part.folder).graph).read_bytes()
        graph = swap_kernels(graph, options.threads or usable_cores())
    session = HostSession(part.folder, options, graph, operators=kernels.library)
    session.runner += f", with {kernels.title}"
    return session
