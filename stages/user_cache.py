"""The cache lies in the folder that is named, or else in the platform's folder for a user's caches."""

import os
from pathlib import Path


def cache_root(named: str | Path | None = None) -> Path:
    folder = named or os.environ.get("PIPELINE_CACHE") or user_cache()
    return Path(os.path.expanduser(folder)).resolve()  # noqa: PTH111 (never raises)


def user_cache() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("qpc-pipeline")
