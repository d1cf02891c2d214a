"""Whatever lies in memory that a kernel leaves unwritten must not reach a real token."""

import ctypes
import platform

import pytest

from stages.lib.targets.shared.host import ort

M_PERTURB = -6


@pytest.fixture
def memory_full_of_nans(monkeypatch):
    """glibc fills each allocation with the complement of the setting's low byte, and 0xFFFFFFFF is a NaN."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("needs glibc's mallopt")
    usual = ort.SessionOptions

    def without_reuse():
        settings = usual()
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = settings.enable_mem_reuse = False
        return settings

    monkeypatch.setattr(ort, "SessionOptions", without_reuse)
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_PERTURB, 0x100)
    yield
    mallopt(M_PERTURB, 0)


@pytest.mark.parametrize(
    "overrides", ["batch_size=1", "batch_size=2", "full_batch_size=2", "batch_size=2 precision=int4"]
)
@pytest.mark.slow
def test_a_hybrid_model_validates(build, memory_full_of_nans, overrides):
    shapes = ("prefill_seq_len=16", "ctx_len=192", *overrides.split())
    assert build("model=qwen3_5_moe", "model.vision=false", *shapes, force="validate").validation["ok"]
