"""Threads follow the CPU quota, and state the memory limit. The cgroups are folders that tests write."""

import os
import resource
import subprocess
import sys
from functools import partial

import pytest
import torch
from threadpoolctl import ThreadpoolController

from stages.lib import cgroups
from stages.lib.cores import default_threads, usable_cores
from stages.lib.runtime.state.budget import default_budget
from stages.lib.thread_pools import considerate_threads
from tests.support.manual import ROOT

V2, V1 = "cgroup2 cgroup2 rw,nsdelegate", "cgroup cgroup rw,cpu,cpuacct"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process on 64 cores, in a group of a tree that has the given files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.delenv("PIPELINE_THREADS", raising=False)

    def enter(files, membership="0::/", kind=V2, root="/"):
        (tmp_path / "cgroup").write_text(f"7:cpuset:/elsewhere\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            f"20 1 8:1 / / rw - ext4 /dev/sda rw\n"
            f"30 20 0:26 {root} {tmp_path}/the\\040tree rw shared:4 - {kind}\n"
        )
        for name, text in files.items():
            (path := tmp_path / "the tree" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return enter


@pytest.mark.parametrize(
    ("limit", "cores"),
    [("400000 100000", 4), ("250000 100000", 2), ("5000 50000", 1), ("max 100000", 64), ("9000 100", 64)],
)
def test_the_whole_cores_of_a_quota_are_used(container, limit, cores):
    container({"cpu.max": limit})
    assert usable_cores() == cores


def test_the_tightest_of_nested_groups_counts(container):
    limits = {"a/cpu.max": "800 100", "a/b/cpu.max": "300 100", "a/b/c:d/cpu.max": "max 100"}
    container(limits | {"a/other/cpu.max": "100 100"}, "0::/a/b/c:d")
    assert usable_cores() == 3


@pytest.mark.parametrize(("quota", "cores"), [(600000, 6), (-1, 64)])
def test_version_1_is_read_where_docker_mounts_only_the_containers_group(container, quota, cores):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}
    container(files, "3:cpu,cpuacct:/docker/abc\n0::/", V1, root="/docker/abc")
    assert usable_cores() == cores


def test_without_cgroups_every_core_is_used(container):
    assert usable_cores() == 64


def test_a_reservation_can_only_lower_the_count(container, monkeypatch):
    container({"cpu.max": "400 100"})
    for reserved, cores in (("2", 2), ("8", 4)):
        monkeypatch.setenv("PIPELINE_THREADS", reserved)
        assert usable_cores() == cores


@pytest.mark.parametrize(("limit", "threads"), [("max 100", 32), ("4000 100", 32), ("400 100", 4)])
def test_a_program_takes_one_thread_for_each_physical_core(container, tmp_path, monkeypatch, limit, threads):
    container({"cpu.max": limit})
    monkeypatch.setattr("stages.lib.cores.PROCESSORS", tmp_path)
    assert default_threads() == usable_cores()
    for number in range(64):
        (folder := tmp_path / f"cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number % 32},{number % 32 + 32}\n")
    assert default_threads() == threads


def test_torch_and_numpy_follow_the_quota_only_while_a_stage_runs(container, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    container({"cpu.max": "200 100"})
    torch.set_num_threads(3)
    blas = ThreadpoolController().select(threading_layer="pthreads")
    with blas.limit(limits=2):
        with considerate_threads():
            inside = torch.get_num_threads(), {pool["num_threads"] for pool in blas.info()}
        assert (torch.get_num_threads(), {pool["num_threads"] for pool in blas.info()} - {2}) == (3, set())
    assert inside[0] == 2 and inside[1] <= {1}


@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="it needs GNU OpenMP and two cores")
@pytest.mark.slow
def test_openmp_threads_sleep_between_jobs_although_torch_was_imported_first():
    """Told to spin for ever, they never sleep unless we see to it. So no clock is needed to tell."""
    script = """
import os, psutil, threading, torch
from stages.lib.thread_pools import considerate_threads

def runnable():
    others = {thread.id for thread in psutil.Process().threads()} - {threading.get_native_id()}
    return [n for n in others if "State:\\tR" in open(f"/proc/self/task/{n}/status").read()]

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
assert runnable()
with considerate_threads():
    torch.ones(1 << 20).exp()
    while runnable():
        os.sched_yield()
"""
    environment = os.environ | {"OMP_WAIT_POLICY": "ACTIVE", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True, timeout=300)


@pytest.mark.parametrize(
    ("files", "membership", "kind"),
    [
        ({"a/memory.max": 2**26, "a/b/memory.max": "max"}, "0::/a/b", V2),
        ({"memory.limit_in_bytes": 2**26}, "3:memory:/", "cgroup cgroup rw,memory"),
    ],
)
def test_the_budget_for_state_is_half_of_what_the_weights_leave_of_a_container(
    container, files, membership, kind
):
    container(files, membership, kind)
    assert [default_budget(weights) for weights in (0, 2**25, 2**30)] == [2**25, 2**24, 2**22]


@pytest.mark.parametrize("capped", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_the_budget_for_state_follows_ulimit(monkeypatch, capped):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**26 if kind == capped else -1, -1))
    assert default_budget(0) == 2**25
