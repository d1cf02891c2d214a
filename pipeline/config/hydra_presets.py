"""Hydra merges the presets wherever the user brings some of their own. It takes long to import."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import files
from stages.errors import InputError

_PRIMARY = "_pipeline_primary_"
_WITHOUT_HYDRAS_OWN = [
    {f"override /hydra/{group}": None}
    for group in (
        "output",
        "launcher",
        "sweeper",
        "help",
        "hydra_help",
        "hydra_logging",
        "job_logging",
        "env",
    )
]
"""They are of use only to `hydra.main`, and would take half of the time."""
_hydra_lock = threading.Lock()


def merge_with_hydra(
    folders: Sequence[Path], primary: dict[str, Any], presets: Sequence[str]
) -> dict[str, Any]:
    """Return the merged keys, and under `hydra` the preset that each group has."""
    try:
        with _fresh_hydra():
            own = {
                "defaults": [*primary["defaults"], *_WITHOUT_HYDRAS_OWN],
                "hydra": {"searchpath": _search_path(folders)},
            }
            ConfigStore.instance().store(_PRIMARY, primary | own)
            merged = hydra.compose(_PRIMARY, list(presets), return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        message = str(error) or str(error.__cause__)
        cause = re.split(r"\n+Config search path", message)[0].replace(_PRIMARY, "the primary config")
        raise InputError(f"Cannot compose the config. {' '.join(cause.split())}") from error
    tree: Any = OmegaConf.to_container(
        OmegaConf.masked_copy(merged, [str(k) for k in merged if k != "hydra"])
    )
    return {**tree, "hydra": dict(merged.hydra.runtime.choices)}


@contextmanager
def _fresh_hydra() -> Iterator[None]:
    """Hydra is global, and the caller may be a Hydra application itself."""
    with _hydra_lock:
        theirs = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            # This package holds no presets. `initialize` would inspect the whole stack to find its caller.
            with hydra.initialize_config_module("pipeline.config", "pipeline", version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = theirs


class FolderSource(ConfigSource):
    """Reads through `files`, so that presets get its limits and its errors."""

    @staticmethod
    def scheme() -> str:
        return "pipeline"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        if (path := self._find(config_path)) is None:
            raise ConfigLoadError(f"{self.path} has no {config_path}")
        text = files.read_text(path)
        config = OmegaConf.create(files.parse(text, path))
        header = self._get_header_dict(text)
        if config_path.startswith("seq/"):
            # Its keys are all top-level, and Hydra overlooks a header that follows a comment or `---`.
            header["package"] = "_global_"
        return ConfigResult(self.provider, self.full_path(), config, header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return files.names_in([Path(self.path)], config_path)

    def _find(self, config_path: str) -> Path | None:
        # A user's own config.yaml is the primary file, which lies over the built-in one.
        if config_path == "config" and Path(self.path) != files.BUILT_IN:
            return None
        return files.find([Path(self.path)], config_path)


def _search_path(folders: Sequence[Path]) -> list[str]:
    Plugins.instance().register(FolderSource)
    return [f"{FolderSource.scheme()}://{folder}" for folder in folders]
