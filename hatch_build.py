"""Compiles the CPU kernels into the wheel, or beside their source for an editable install."""

import platform
import runpy
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "stages/lib/targets/cpu/kernels"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if platform.machine() != "x86_64":
            return
        folder = Path(self.root, KERNELS)
        compilation = runpy.run_path(str(folder / "compilation.py"))
        wanted = {
            folder / compilation["library_name"](name): name for name in compilation["INSTRUCTION_SETS"]
        }
        for outdated in set(folder.glob("*.so")) - wanted.keys():
            outdated.unlink()
        missing = [name for library, name in wanted.items() if not library.exists()]
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda name: compilation["compile_library"](name, folder), missing))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The kernels did not compile, so stock operators will run: {error}")
            return
        build_data["artifacts"] += [f"/{KERNELS}/{library.name}" for library in wanted]
        # The library uses nothing of Python's, so one wheel serves every version.
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}
