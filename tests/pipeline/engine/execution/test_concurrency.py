"""Several processes on one cache, and signals."""

import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import pipeline
from tests.pipeline.toy import ARTIFACTS, REPOSITORY, STAGES, artifacts, having, manifests, wait_for


def test_eight_builds_beside_gc_run_each_stage_once(toy, cli):
    gate = toy.folder / "gate"
    toy.order(export={"until": gate})
    builds = [toy.start("--json") for _ in range(8)]
    done, statuses = threading.Event(), []

    def collect():
        while not done.wait(0.02):
            # Until the gate opens, whatever exists is in use, so even this gc must leave it.
            with opening:
                limit = [] if gate.exists() else ["--max-size=0"]
                statuses.append(cli("cache", "gc", *limit, f"cache.dir={toy.cache}").status)

    def waits_for_export(build):
        return any("writing weights" in line.lower() or "is writing export" in line for line in build.stderr)

    opening, collector = threading.Lock(), threading.Thread(target=collect)
    collector.start()
    try:
        assert all(map(waits_for_export, builds))
    finally:
        with opening:
            gate.touch()
        documents = [json.loads(build.communicate()[0]) for build in builds]
        done.set()
        collector.join()
    assert [document for document in documents if not document["ok"]] == []
    assert sorted(toy.runs()) == sorted(STAGES)
    assert set(statuses) == {0}
    assert len(manifests(toy.cache)) == ARTIFACTS


def test_force_does_not_disturb_a_build_that_uses_the_entry(toy):
    gate = toy.folder / "gate"
    toy.order(validate={"until": gate})
    user = toy.start()
    wait_for(lambda: "validate" in toy.runs())
    (weights,) = toy.cache.rglob("model.onnx.data")
    before = weights.stat().st_ino
    assert having("built", toy.build("until=export", force="export")) == {"export"}
    gate.touch()
    assert (user.wait(), weights.stat().st_ino) == (0, before)


@pytest.mark.parametrize(("number", "jobs"), [(signal.SIGINT, 1), (signal.SIGTERM, 2), (signal.SIGHUP, 1)])
def test_an_interrupt_exits_130_and_leaves_no_debris(toy, number, jobs):
    toy.order(export={"until": toy.folder / "never"})
    build = toy.start("--json", f"jobs={jobs}")
    wait_for(lambda: list(toy.cache.rglob("model.onnx.data")))
    workers = psutil.Process(build.pid).children()
    build.send_signal(number)
    stdout, stderr = build.communicate()
    assert (build.returncode, json.loads(stdout)["ok"]) == (130, False)
    assert "Traceback" not in stderr
    assert not list(toy.cache.rglob("*.partial"))
    assert not any(worker.is_running() for worker in workers)


def test_jobs_run_side_by_side_and_give_the_bytes_of_a_serial_run(toy):
    toy.order(compile={"company": 2})
    assert toy.sweep("ctx_len=512,1024", "jobs=2", "memory_gib=16").ok
    assert os.getpid() not in {pid for _, _, pid, _ in toy.journal()}
    assert toy.sweep("ctx_len=512,1024", f"cache.dir={toy.folder / 'serial'}").ok
    assert artifacts(toy.cache) == artifacts(toy.folder / "serial")


def test_jobs_that_do_not_fit_the_budget_together_take_turns(toy):
    assert toy.sweep("ctx_len=512,1024", "jobs=4", "memory_gib=0.3").ok
    assert [event for event, *_ in toy.journal()] == ["begin", "end"] * 8


def test_a_worker_that_dies_fails_only_its_build(toy):
    toy.order(compile={"when": "ctx_len=512", "die_once": toy.folder / "died"})
    dead, other = toy.sweep("ctx_len=512,1024", "jobs=2").builds
    assert "compile_prepare lang ended with status -9, as when memory runs out" in dead.error
    assert other.ok
    assert having("built", toy.build("ctx_len=512")) == {"compile", "validate"}


def test_a_workers_error_keeps_its_type_and_report(toy):
    toy.order(validate={"invalid": True})
    (build,) = toy.sweep("jobs=2").builds
    assert isinstance(build.failure, pipeline.ValidationError)
    assert build.validation["ok"] is False


@pytest.mark.slow
def test_the_stress_command_in_short():
    command = [sys.executable, "-m", "tests.pipeline.stress", "--toy", "--kills=10", "--every=13"]
    ran = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "Recovered from 10 kills" in ran.stdout
