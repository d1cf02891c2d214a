"""What a machine lacks is named with its remedy, and stops nothing that can do without it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from stages.errors import InputError, StageError
from stages.lib.targets import find_target
from stages.lib.targets.gpu import discovery, provider
from stages.lib.targets.gpu.adapter import Adapter
from stages.lib.targets.gpu.options import ALLOW_SOFTWARE, FUSED_QUERIES, Settings
from tests.support.manual import ROOT

SOFTWARE = Adapter("Emulator", "software", "driver 1", 2**34, has_fp16=True)
SMALL = Adapter("Small card", "discrete", "driver 2", 2**16, has_fp16=False)
BUILD = ("model=llama", "model.layers=1", "hw=gpu", "ctx_len=64")


@pytest.fixture
def machine(monkeypatch):
    def having(*adapters, extra=True):
        monkeypatch.delenv(ALLOW_SOFTWARE, raising=False)
        monkeypatch.setattr(discovery, "adapters", lambda: adapters)
        monkeypatch.setattr(discovery, "has_provider", lambda: extra)

    return having


@pytest.mark.parametrize(
    ("adapters", "extra", "message"),
    [
        ((), True, "no GPU that Vulkan can see. Install the GPU's Vulkan driver"),
        ((SMALL,), False, r"pip install '\.\[gpu\]'"),
        ((SOFTWARE,), True, "Emulator, which emulates a GPU.* set hw.allow_software=true"),
        ((SMALL,), True, r"needs .* for weights .* Small card has 65.5 kB. Choose a narrower precision"),
    ],
    ids=["no adapter", "no extra", "software", "too little memory"],
)
def test_it_compiles_anywhere_and_says_why_it_cannot_run(build, machine, adapters, extra, message):
    machine(*adapters, extra=extra)
    program = build(*BUILD, "until=compile").step("compile").path
    with pytest.raises(InputError, match=message):
        pipeline.load_program(program)


def test_a_setting_chooses_the_adapter_and_a_process_keeps_to_it(build, cli, machine, monkeypatch):
    machine(SMALL, SOFTWARE)
    monkeypatch.setattr(provider, "_TAKEN", {"number": 1})
    program = build(*BUILD, "until=compile").step("compile").path
    assert build(*BUILD, "until=compile", "hw.device_ids=[1]").step("compile").path == program
    for ids, message in [
        ([], "already runs on adapter 1"),
        ([1], "Adapter 1 is Emulator, which emulates"),
        ([2], "names adapter 2, which this machine lacks. Give 0 for Small card, 1 for Emulator"),
        ([0, 1], "a program runs on one GPU"),
    ]:
        with pytest.raises(InputError, match=message):
            pipeline.load_program(program, device_ids=ids)
    (sizing,) = cli("plan", *BUILD, "hw.device_ids=[1]", "--json").json["builds"][0]["sizing"]
    assert sizing["capacity_bytes"] == SOFTWARE.memory_bytes


def test_only_the_chosen_adapter_decides_whether_a_timing_counts(machine):
    machine(SMALL, SOFTWARE)
    target = find_target("gpu")
    chosen = (Settings(allow_software=True, device_ids=[number]) for number in range(3))
    assert [target.runs_at_own_speed(settings, ()) for settings in chosen] == [True, False, False]


@pytest.mark.slow
def test_the_provider_opens_the_chosen_adapter(adapter, tmp_path):
    """The loader is given a copy of lavapipe too, so that there is an adapter 1, and none after it."""
    if not (driver := os.environ.get("VK_ICD_FILENAMES")):
        pytest.skip("it needs the lavapipe that .ci/run installs")
    icd = json.loads(Path(driver).read_text())
    icd["ICD"]["library_path"] = str(shutil.copy(Path(driver).parent / icd["ICD"]["library_path"], tmp_path))
    (second := tmp_path / "second.json").write_text(json.dumps(icd))
    script = (
        "import sys; from stages.lib.targets.gpu import provider as p; p.take_adapter(int(sys.argv[1])); "
        "p.load(p.tiny_graph({'x': 'float32'}, lambda op, x: [op.Neg(x)]))"
    )
    env = os.environ | {"VK_ICD_FILENAMES": f"{driver}:{second}", "LD_LIBRARY_PATH": str(ROOT / ".tools/lib")}
    there, beyond = (
        subprocess.run([sys.executable, "-c", script, n], env=env, cwd=ROOT, capture_output=True, text=True)
        for n in "12"
    )
    assert there.returncode == 0, there.stderr
    assert "adapterIndex 2 is out of range; Dawn enumerated 2" in beyond.stderr


def test_an_older_provider_counts_as_none(adapter, monkeypatch):
    assert discovery.has_provider()
    monkeypatch.setattr(discovery, "version", lambda _: "0.4.0")
    assert not discovery.has_provider()


def test_validation_never_moves_to_the_cpu(build, machine):
    machine(SOFTWARE)
    with pytest.raises(InputError, match=r"hw\.allow_software=true.*until=compile needs no GPU"):
        build(*BUILD)


def test_plan_gives_the_memory_of_the_adapter(cli, machine):
    machine(SOFTWARE)
    (one,), (four,) = (
        cli("plan", *BUILD, slots, "--json").json["builds"][0]["sizing"]
        for slots in ("batch_size=1", "full_batch_size=4")
    )
    assert one["capacity_bytes"] == SOFTWARE.memory_bytes and one["weights_bytes"] == four["weights_bytes"]
    assert four["state_bytes"] == 4 * one["state_bytes"] * (64 + FUSED_QUERIES) // 64 > 0


def test_plan_notes_a_program_that_the_adapter_cannot_hold(cli, machine):
    for adapter in (SOFTWARE, SMALL):
        machine(adapter)
        assert (f"B, and {adapter.name} has" in cli("plan", *BUILD).stdout) == (adapter is SMALL)


def test_doctor_lists_the_adapters_and_fails_for_no_lack(cli, machine, tmp_path):
    machine(SOFTWARE, SMALL, extra=False)
    ran = cli("doctor", "hw=gpu", "--out", tmp_path / "report.json", "--json")
    checks = ran.json["checks"]
    assert (ran.status, [c["status"] for c in checks]) == (0, ["warning", "warning", "ok", "skipped"])
    assert checks[2]["finding"] == "Small card is discrete, with 65.5 kB and driver 2. It lacks fp16."


@pytest.mark.slow
def test_doctor_computes_on_a_real_adapter(cli, adapter, tmp_path):
    ran = cli("doctor", "hw=gpu", "--out", tmp_path / "report.json", "--json")
    assert {check["status"] for check in ran.json["checks"]} == {"ok"}
    assert adapter.name in ran.json["checks"][-1]["finding"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("Failed to download data from buffer. wgpu::MapAsyncStatus value: 4", "the device was lost"),
        ("vkQueueSubmit failed with VK_ERROR_DEVICE_LOST", "the device was lost.* Start again"),
        ("vkAllocateMemory failed with VK_ERROR_OUT_OF_DEVICE_MEMORY", "out of memory. Choose a narrower"),
        ("Too many storage buffers in shader. Current: 20, Max is 16", "its buffers. A smaller ctx_len"),
        ("Failed to get a WebGPU adapter: No supported adapters", "takes none of the adapters. Update"),
        ("Anything else", "failed to run: Anything else"),
    ],
)
def test_an_error_of_the_provider_is_explained(words, cause):
    with pytest.raises(StageError, match=cause), provider.using_device("run"):
        raise RuntimeError(words)
