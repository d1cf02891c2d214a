"""Records the commit in the wheel, and compiles the CPU kernels into it or beside their source."""

import platform
import runpy
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "stages/lib/targets/cpu"


class WheelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = TemporaryDirectory()
        self._add_commit(build_data)
        self._add_kernels(build_data)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _add_commit(self, build_data: dict[str, Any]) -> None:
        module = runpy.run_path(str(Path(self.root, "pipeline/version.py")))
        if commit := module["commit_of"](Path(self.root)):
            (path := Path(self._scratch.name, module["COMMIT_FILE"])).write_text(commit)
            build_data["extra_metadata"][str(path)] = path.name

    def _add_kernels(self, build_data: dict[str, Any]) -> None:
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
