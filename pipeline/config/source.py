"""This Hydra config source reads through `files`, so that presets get its limits and its errors."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf

from pipeline.config import files


class FolderSource(ConfigSource):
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


def search_path(folders: Sequence[Path]) -> list[str]:
    Plugins.instance().register(FolderSource)
    return [f"{FolderSource.scheme()}://{folder}" for folder in folders]
