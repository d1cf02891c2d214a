"""Files that change under a loaded program give an error, and never another answer or SIGBUS."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pytest
from PIL import Image

import pipeline
from stages.errors import StageError
from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.runtime.program_files import ProgramFiles

OLD, NEW = b"a" * 200_000, b"b" * 200_000
PROMPT = [5, 6, 7]
needs_leases = pytest.mark.skipif(not hasattr(fcntl, "F_SETLEASE"), reason="only Linux has file leases")


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "weights").write_bytes(OLD)
    os.utime(path, (1, 1))
    return path


@pytest.fixture(params=["leased", "another user's"])
def files(request, file, monkeypatch):
    if request.param != "leased":
        monkeypatch.delattr(fcntl, "F_SETLEASE", raising=False)
    return ProgramFiles([file])


def copy_with_its_date(file):
    changed_at = file.stat().st_ctime_ns
    file.write_bytes(NEW)
    os.utime(file, (1, 1))
    while file.stat().st_ctime_ns == changed_at:  # The clock of some file systems is coarse.
        os.utime(file, (1, 1))


def replace_by_rename(file):
    file.with_name("new").write_bytes(NEW)
    file.with_name("new").rename(file)


@pytest.mark.parametrize(
    "write", [lambda file: file.write_bytes(NEW), lambda file: os.truncate(file, 9), copy_with_its_date]
)
def test_a_write_fails_every_later_run(file, files, write):
    write(file)
    assert "overwritten" in files.fault()
    for _ in range(2):
        with pytest.raises(StageError, match="was overwritten"), files.reading():
            pass


def test_no_run_starts_on_a_file_that_is_cut_short(file, files):
    os.truncate(file, 9)
    with pytest.raises(StageError), files.reading():
        pytest.fail("It would read past the file's end.")


@pytest.mark.parametrize(
    "change",
    [replace_by_rename, os.unlink, lambda file: file.chmod(0o400), lambda file: os.link(file, f"{file}.2")],
)
def test_what_leaves_the_bytes_alone_is_harmless(file, files, change):
    change(file)
    with files.reading():
        assert files.fault() is None


def test_a_file_is_not_opened_late_once_its_path_leads_to_another(file, files):
    replace_by_rename(file)
    with pytest.raises(StageError, match="was replaced"), files.opening():
        pytest.fail("It would open the other file.")
    assert "was replaced" in files.fault()


def test_without_a_lease_a_run_that_met_a_write_is_discarded(file, monkeypatch):
    monkeypatch.delattr(fcntl, "F_SETLEASE", raising=False)
    with pytest.raises(StageError, match="was overwritten"), ProgramFiles([file]).reading():
        file.write_bytes(NEW)


@needs_leases
def test_a_writer_waits_for_the_run_that_is_under_way(file):
    files, asked = ProgramFiles([file]), []
    before = signal.signal(signal.SIGURG, lambda *_: asked.append(True))
    try:
        with files.reading():
            writer = subprocess.Popen([sys.executable, "-S", "-c", f"open({str(file)!r}, 'w')"])
            while not asked and writer.poll() is None:
                os.sched_yield()
            size = file.stat().st_size
    except StageError:  # The writer may have got in before the last check.
        pass
    finally:
        signal.signal(signal.SIGURG, before)
    assert (size, writer.wait(), file.stat().st_size) == (len(OLD), 0, 0)


@needs_leases
def test_no_run_starts_while_a_writer_has_the_file_open(file):
    files = ProgramFiles([file])
    with file.open("r+b"), pytest.raises(StageError, match="being overwritten"), files.reading():
        pytest.fail("The writer could truncate it at any moment.")
    with files.reading():
        assert files.fault() is None


@pytest.fixture(scope="module")
def packs(cli, tmp_path_factory):
    """Two packs whose files have the same names and sizes, and other weights."""
    folder = tmp_path_factory.mktemp("packs")
    ran = cli("pack", "model=llama", "precision=int4", "--out", folder / "first")
    assert ran.status == 0, ran.stderr
    weights = shutil.copytree(folder / "first", folder / "other") / "language" / WEIGHTS_FILE
    weights.write_bytes(bytes(weights.stat().st_size))
    return folder


@pytest.fixture
def live(packs, tmp_path):
    return shutil.copytree(packs / "first", tmp_path / "live")


def tokens(program, **options):
    return program.generate([PROMPT], max_new_tokens=8, ignore_stop=True, **options).outputs[0].token_ids


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("event", ["copy", "truncate"])
def test_a_pack_that_is_overwritten_answers_no_more(packs, live, kernels, event):
    with pipeline.load_program(live, kernels=kernels) as program:
        tokens(program)
        if event == "copy":
            subprocess.run(["cp", "-r", f"{packs}/other/.", live], check=True)
        else:
            os.truncate(live / "language" / WEIGHTS_FILE, 0)
        with pytest.raises(StageError, match="was overwritten"):
            tokens(program)
        assert "was overwritten" in program.fault()


def test_a_pack_that_is_replaced_by_rename_goes_on_with_the_old_weights(packs, live):
    with pipeline.load_program(live) as program:
        before = tokens(program)
        shutil.rmtree(live.rename(live.with_name("old")))
        shutil.copytree(packs / "other", live)
        assert tokens(program, reuse_prefix=False) == before
        assert program.fault() is None


def test_the_tokenizer_is_the_one_that_was_there_at_load(live):
    with pipeline.load_program(live) as first, pipeline.load_program(live) as second:
        expected = first.generate("Hello", max_new_tokens=4).outputs
        shutil.rmtree(live)
        assert second.generate("Hello", max_new_tokens=4).outputs == expected


def test_a_tower_is_the_old_one_if_it_was_preloaded_and_otherwise_an_error(cli, tmp_path):
    ran = cli("pack", "model=qwen3_vl", "image_sizes=[[64,96]]", "--out", live := tmp_path / "live")
    assert ran.status == 0, ran.stderr
    request = {"images": [Image.new("RGB", (96, 64))], "max_new_tokens": 2}
    with pipeline.load_program(live) as preloaded, pipeline.load_program(live) as late:
        preloaded.preload()
        shutil.copytree(live.rename(tmp_path / "old"), live)
        assert preloaded.generate("What?", **request).outputs and preloaded.fault() is None
        with pytest.raises(StageError, match="was replaced"):
            late.generate("What?", **request)
        assert "was replaced" in late.fault() and tokens(late) == tokens(preloaded)
