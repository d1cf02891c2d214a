"""Builds the wheel for 64-bit Arm, and runs its kernels under emulation."""

import os
import platform
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest

from stages.lib.targets.cpu.compilation import compile_library, library_name
from tests.pipeline.servers import program
from tests.pipeline.toy import REPOSITORY
from tests.stages.lib.targets.cpu.operators import EMULATED, THOROUGH

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator and its tools are for x86-64"),
]

PROCESSORS = {"i8mm": "max,sve=off,sme=off,pauth=off", "neon": "neoverse-n1"}
"""A processor on which each instruction set is the best. What is turned off would only slow the emulator."""

BUILD_WHEEL = """
from hatchling.builders.wheel import WheelBuilder
print(*WheelBuilder(".").build(directory="dist", versions=["standard"]))
"""


def emulate(processor, clone, *arguments, **variables):
    """Run Python for Arm in a folder, and return what it prints."""
    emulator, python = (Path(program(name)).resolve() for name in ("qemu-execve-aarch64", "aarch64-python"))
    libraries = emulator.parents[1] / "aarch64-conda-linux-gnu/sysroot"
    packages = clone, python.parents[1] / "packages", sysconfig.get_path("purelib")
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, packages)), "OPENBLAS_NUM_THREADS": "1"}
    command = [emulator, "-L", libraries, "-cpu", processor, python, *arguments]
    ran = subprocess.run(command, cwd=clone, env=os.environ | variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-4000:] + ran.stdout[-4000:]
    return ran.stdout.strip()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A copy of the project in which Arm has built its wheel, and so has compiled the kernels."""
    clone = tmp_path_factory.mktemp("arm")
    for name in ("pipeline", "stages", "conf", "tests"):
        shutil.copytree(REPOSITORY / name, clone / name)
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, clone)
    emulate(
        PROCESSORS["neon"], clone, "-c", BUILD_WHEEL, CC=f"{program('aarch64-conda-linux-gnu-gcc')} -Werror"
    )
    return clone


def test_the_wheel_has_both_libraries_and_only_one_needs_the_matrix_instructions(clone):
    (wheel,) = clone.glob("dist/*-py3-none-linux_aarch64.whl")
    with zipfile.ZipFile(wheel) as archive:
        libraries = [clone / name for name in archive.namelist() if name.endswith(".so")]
    disassemble = program("aarch64-conda-linux-gnu-objdump"), "--disassemble=multiply_tile"
    has_matrices = {
        path.name: b"smmla" in subprocess.check_output([*disassemble, path]) for path in libraries
    }
    assert has_matrices == {library_name("i8mm"): True, library_name("neon"): False}


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (PROCESSORS["i8mm"], "our Arm int8 matrix kernels"),
        (PROCESSORS["neon"], "our NEON dot product kernels"),
        ("cortex-a72", "this processor lacks NEON dot product instructions"),
    ],
)
def test_a_processor_gets_the_best_kernels_that_it_can_run(clone, processor, expected):
    script = "from stages.lib.targets.cpu.library import choose_kernels; print(choose_kernels('auto'))"
    assert expected in emulate(processor, clone, "-c", script)


@pytest.fixture(scope="module")
def pack(cli, tmp_path_factory):
    pack = tmp_path_factory.mktemp("arm") / "pack"
    model = "model=qwen3_5_moe", "model.vision=false", "seq=short", "precision=int4"
    assert cli("pack", *model, "--out", pack).status == 0
    return pack


def run_tests(clone, pack, processor, *selection, **variables):
    names = "foreign_pack", "test_products", "test_adapter_updates", "test_mixers", "test_plans", "test_texts"
    files = (Path(__file__).relative_to(REPOSITORY).with_name(f"{name}.py") for name in names)
    variables |= {EMULATED: "1", "PIPELINE_TESTS_PACK": str(pack), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = emulate(processor, clone, "-m", "pytest", "-p", "xdist", "-x", *selection, *files, **variables)
    print(printed)
    assert "skipped" not in printed


def test_the_operators_and_a_pack_from_x86(clone, pack):
    """The two sets differ only in their products, and one process for both spares the slow imports."""
    run_tests(clone, pack, PROCESSORS["i8mm"], "-k", "i8mm or test_products or foreign_pack")


@pytest.mark.exhaustive
@pytest.mark.parametrize("instruction_set", PROCESSORS)
def test_each_set_on_its_own_processor_with_every_number_of_threads(clone, pack, instruction_set):
    run_tests(clone, pack, PROCESSORS[instruction_set], "-m", "", "-k", instruction_set, **{THOROUGH: "1"})


@pytest.mark.parametrize(
    ("instruction_set", "processor"),
    [("i8mm", "apple_m2"), pytest.param("neon", "apple_m1", marks=pytest.mark.exhaustive)],
)
def test_the_library_compiles_and_links_for_macos(instruction_set, processor, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", f"{program('zig')} cc -target aarch64-macos")
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path))
    # Zig names processors in its own way, and its last word counts. Optimising would only take longer.
    flags = f"-mcpu={processor}", "-O0", "-fno-sanitize=undefined", "-Werror"
    mach_o_for_arm = bytes.fromhex("cffaedfe 0c000001")
    assert compile_library(instruction_set, tmp_path, flags).read_bytes().startswith(mach_o_for_arm)
