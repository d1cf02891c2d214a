"""Records the commit in the wheel, and compiles the CPU kernels into it or beside their source."""

import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "stages/lib/targets/cpu"


class WheelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = TemporaryDirectory()
        self._version = runpy.run_path(str(Path(self.root, "pipeline/version.py")))
        self._add_commit(build_data)
        self._add_kernels(build_data)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _add_commit(self, build_data: dict[str, Any]) -> None:
        if commit := self._version["commit_of"](Path(self.root)):
            (path := Path(self._scratch.name, self._version["COMMIT_FILE"])).write_text(commit)
            build_data["extra_metadata"][str(path)] = path.name

    def _add_kernels(self, build_data: dict[str, Any]) -> None:
        folder = Path(self.root, KERNELS)
        compilation = runpy.run_path(str(folder / "compilation.py"))
        wanted = {folder / compilation["library_name"](name): name for name in compilation["native_sets"]()}
        for outdated in set(folder.glob("*.so")) - wanted.keys():
            outdated.unlink()

        def compile_one(name: str) -> None:
            try:
                compilation["compile_library"](name, folder)
            except (
                OSError,
                subprocess.CalledProcessError,
            ) as error:  # An old compiler may know only one set.
                self.app.display_warning(
                    f"The {name} kernels did not compile, so slower ones will run: {error}"
                )

        with ThreadPoolExecutor() as pool:
            list(pool.map(compile_one, [name for library, name in wanted.items() if not library.exists()]))
        if compiled := [f"/{KERNELS}/{library.name}" for library in wanted if library.exists()]:
            build_data["artifacts"] += compiled
            build_data |= {"pure_python": False, "tag": self._version["wheel_tag"]()}
