"""Spreading weights over NUMA nodes. A machine's nodes are folders that the tests write."""

import mmap
import sys

import pytest

from stages.lib.targets.cpu import numa

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux moves pages")
MIB = 2**20


@pytest.fixture
def weights(tmp_path):
    with (path := tmp_path / "weights").open("wb") as file:
        file.truncate(70 * MIB)
    return path


@pytest.mark.parametrize(
    ("nodes", "threads", "expected"),
    [
        ([0, 0, 2, 2], 3, [(0, 64 * MIB, [0, 2]), (64 * MIB, 6 * MIB, [0, 2])]),
        ([0, 0, 2, 2], 2, []),
        ([1, 1, 1, 1], 8, []),
    ],
)
def test_weights_are_spread_only_for_threads_that_do_not_fit_one_node(
    weights, tmp_path, monkeypatch, nodes, threads, expected
):
    cores, moves = [tmp_path / f"cpu{number}" for number in range(len(nodes))], []
    for core, node in zip(cores, nodes, strict=True):
        (core / f"node{node}").mkdir(parents=True)
    monkeypatch.setattr(numa, "core_folders", lambda: cores)
    monkeypatch.setattr(numa, "move_stripes", lambda path, *move: moves.append(move) or ())
    numa.spread_weights([weights], threads)
    assert moves == expected


def test_the_system_is_asked_for_every_page(weights):
    if (found := numa.move_stripes(weights, 2 * MIB, MIB + 1, [0])) is None:
        pytest.skip("this system does not let pages be moved")
    assert found.tolist() == [0] * (MIB // mmap.PAGESIZE + 1)
    assert numa.move_stripes(weights, 0, 4 * MIB, [0, 999]) is None
