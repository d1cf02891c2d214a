"""Goes from a checkpoint to a token without those parts of Linux that macOS lacks."""

import fcntl
import io
import mmap
import os

import pytest

ONLY_ON_LINUX = {
    os: ["sched_getaffinity", "O_TMPFILE", "O_DIRECT", "memfd_create", "posix_fallocate", "posix_fadvise"],
    fcntl: ["F_SETLEASE", "F_SETSIG"],
    mmap: ["MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MAP_POPULATE"],
}


@pytest.mark.slow
def test_a_model_is_built_validated_and_run(cli, tmp_path, monkeypatch):
    model = "model=llama", "model.layers=1", "seq=short", "precision=int4"
    asked = "generate", *model, "--token-ids", "1,2,3", "--max-new-tokens", 4, "--json"
    expected = cli(*asked).json["outputs"][0]["token_ids"]
    usual_open, refused = io.open, set()

    def open_without_proc(file, *arguments, **options):
        if str(file).startswith(("/proc/", "/sys/")):
            refused.add(str(file))
            raise FileNotFoundError(file)
        return usual_open(file, *arguments, **options)

    monkeypatch.setattr(io, "open", open_without_proc)  # pathlib calls this one, and psutil does not.
    for module, names in ONLY_ON_LINUX.items():
        for name in names:
            monkeypatch.delattr(module, name, raising=False)
    assert cli(*asked, f"cache.dir={tmp_path}").json["outputs"][0]["token_ids"] == expected
    assert "/proc/self/mounts" in refused
