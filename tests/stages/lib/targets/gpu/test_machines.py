"""What a machine lacks is named with its remedy, and stops nothing that can do without it."""

import pytest

import pipeline
from stages.errors import InputError, StageError
from stages.lib.targets.gpu import discovery, provider
from stages.lib.targets.gpu.adapter import Adapter
from stages.lib.targets.gpu.options import ALLOW_SOFTWARE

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
        ((SMALL,), False, r"pip install 'qpc-pipeline\[gpu\]'"),
        ((SOFTWARE,), True, "Emulator, which emulates a GPU.* set hw.allow_software=true"),
        ((SMALL,), True, r"needs .* for weights .* Small card has 6.1e-05 GiB. Choose a narrower precision"),
    ],
    ids=["no adapter", "no extra", "software", "too little memory"],
)
def test_it_compiles_anywhere_and_says_why_it_cannot_run(build, machine, adapters, extra, message):
    machine(*adapters, extra=extra)
    program = build(*BUILD, "until=compile").step("compile").path
    with pytest.raises(InputError, match=message):
        pipeline.load_program(program)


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
    assert four["state_bytes"] == 5 * one["state_bytes"] > 0


def test_plan_notes_a_program_that_the_adapter_cannot_hold(cli, machine):
    for adapter in (SOFTWARE, SMALL):
        machine(adapter)
        assert (f"GiB, and {adapter.name} has" in cli("plan", *BUILD).stdout) == (adapter is SMALL)


def test_doctor_lists_the_adapters_and_fails_for_no_lack(cli, machine, tmp_path):
    machine(SOFTWARE, SMALL, extra=False)
    ran = cli("doctor", "hw=gpu", "--out", tmp_path / "report.json", "--json")
    checks = ran.json["checks"]
    assert (ran.status, [c["status"] for c in checks]) == (0, ["warning", "warning", "ok", "skipped"])
    assert checks[2]["finding"] == "Small card is discrete, with 6.1e-05 GiB and driver 2. It lacks fp16."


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
