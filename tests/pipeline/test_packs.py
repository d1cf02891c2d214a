import json
import shutil
import subprocess
from dataclasses import replace

import onnx
import onnxruntime
import pytest
from PIL import Image

import pipeline
from pipeline.config.files import BUILT_IN
from pipeline.programs import packing
from pipeline.programs.provenance import Provenance
from pipeline.programs.verdicts import Verdict
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.progress import Progress
from stages.records import decode

SMALL = ("prefill_seq_len=16", "ctx_len=256")
MODEL = ("model=qwen3_vl_moe", "model.layers=2", "mode=disaggregated", "image_sizes=[[64,96]]", *SMALL)


def assert_opens_in_plain_onnx(path):
    onnx.checker.check_model(path)
    onnx.load(path)
    onnxruntime.InferenceSession(path)


def answer(folder, photo, **options):
    with pipeline.load_program(folder, **options) as program:
        return program.generate("What?", images=[photo], max_new_tokens=6).outputs[
            0
        ].token_ids, program.runner


@pytest.fixture
def packed(cli, tmp_path):
    assert cli("pack", "model=llama", *SMALL, "--out", tmp_path / "pack").status == 0
    return tmp_path / "pack"


@pytest.fixture
def write(build, tmp_path):
    built = build("model=llama", *SMALL)
    bundle = Bundle(built.step("load").path, {"lang": PartFiles.at(built.step("compile").path)})
    passed = decode(Provenance, json.loads(json.dumps(built.provenance)))
    return lambda **changes: packing.write_pack(
        [packing.PackedBuild(bundle, replace(passed, **changes), {})], tmp_path / "pack", BUILT_IN, Progress()
    )


@pytest.mark.parametrize("target", ["cpu", "ai100"])
@pytest.mark.slow
def test_a_pack_works_elsewhere_without_the_cache(cli, sdk, tmp_path, target):
    Image.linear_gradient("L").save(photo := tmp_path / "photo.png")
    overrides = (*MODEL, f"hw={target}", f"cache.dir={tmp_path / 'cache'}")
    generated = cli(
        "generate", *overrides, "--prompt", "What?", "--image", photo, "--max-new-tokens", 6, "--json"
    )
    expected = generated.json["outputs"][0]["token_ids"]
    ran = cli("pack", *overrides, "--out", tmp_path / "out", "--json")
    assert_opens_in_plain_onnx(ran.json["builds"][0]["onnx_path"])

    shutil.rmtree(tmp_path / "cache")
    moved = shutil.move(tmp_path / "out", tmp_path / "it's my pack")
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=moved, check=True)
    files = [path for path in moved.rglob("*") if path.is_file()]
    assert not [path for path in files if path.is_symlink() or str(tmp_path).encode() in path.read_bytes()]
    assert sum(path.name == "model.onnx.data" for path in files) == 2
    for graph in moved.rglob("*.onnx"):
        assert_opens_in_plain_onnx(graph)
    assert answer(moved, photo)[0] == expected
    assert "\ntransformers==" in (moved / "deploy/requirements.txt").read_text()  # It reads the images.

    assert (moved / "compile.sh").exists() == (target == "ai100")
    if target == "ai100":
        subprocess.run([moved / "compile.sh", sdk.root], cwd=tmp_path, check=True)
        assert len(list(moved.rglob("qpc/programqpc.bin"))) == 3
        sdk.plug_in()
        assert answer(moved, photo, sdk_root=str(sdk.root)) == (expected, "Cloud AI 100 (device 0)")


def test_packing_makes_no_link_to_the_caches_weights(packed, build):
    assert_opens_in_plain_onnx(build("model=llama", *SMALL).onnx_path)
    assert {path.stat().st_nlink for path in packed.rglob("*") if path.is_file()} == {1}


def test_a_pack_that_was_not_copied_whole_is_refused(packed):
    next(packed.rglob("model.onnx.data")).write_bytes(b"cut")
    with pytest.raises(pipeline.InputError, match="Copy the pack again"):
        pipeline.load_program(packed)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"builds": {".": {"model": "../model", "programs": {}}}}, "outside"), ({"format": 4}, "Upgrade")],
)
def test_an_index_that_cannot_be_followed_is_refused(packed, change, message):
    index = packed / "pack.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.load_program(packed)


def test_a_folder_with_files_in_it_is_left_alone(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert cli("pack", "model=llama", "--out", tmp_path).status == 2
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_empty_folder_is_filled_in_place(write, tmp_path):
    (tmp_path / "pack").mkdir()
    before = (tmp_path / "pack").stat().st_ino
    write()
    assert (tmp_path / "pack").stat().st_ino == before
    pipeline.load_program(tmp_path / "pack").close()


def test_a_program_that_failed_validation_is_not_packed(cli, write, tmp_path):
    ran = cli(
        "pack", "model=llama", "precision=int4", "validate.max_kl=1e-9", *SMALL, "--out", tmp_path / "pack"
    )
    assert ran.status == 1
    with pytest.raises(pipeline.ValidationError, match="not packed"):
        write(verdict=Verdict.of({"ok": False}, "It is wrong.", ""))
    assert not (tmp_path / "pack").exists()


def test_a_full_disk_leaves_no_part_of_a_pack(write, tmp_path, monkeypatch):
    def fill_up(source):
        yield b"start"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(packing, "_blocks", fill_up)
    with pytest.raises(pipeline.StageError, match="No space left"):
        write()
    assert not list(tmp_path.iterdir())


def tokens(folder, **options):
    with pipeline.load_program(folder, **options) as program:
        return program.ctx_len, program.generate([[1, 2, 3]], max_new_tokens=4).outputs[0].token_ids


@pytest.mark.slow
def test_a_locked_sweep_is_one_pack_with_each_set_of_weights_once(cli, tmp_path):
    lock, out = ("--lock-file", tmp_path / "lock"), tmp_path / "pack"
    assert (
        cli("lock", "-m", "model=llama", *SMALL, "ctx_len=256,128", "precision=fp32,int4", *lock).status == 0
    )
    builds = cli("pack", "--locked", *lock, "--out", out, "--json").json["builds"]
    assert builds[3]["path"] == str(out / "builds/ctx_len=128,precision=int4")
    assert [len(list(out.rglob(name))) for name in ("model.onnx.data", "model.json")] == [2, 1]
    for each in builds:
        assert tokens(each["path"]) == tokens(each["programs"]["lang_qpc_path"])
        shown = cli("cache", "show", each["path"], "--json").json
        assert shown["provenance"]["settings"] == each["provenance"]["settings"]
    for graph in out.rglob("*.onnx"):
        assert_opens_in_plain_onnx(graph)
    with pytest.raises(
        pipeline.InputError, match=r"(?s)builds of a sweep.*builds/ctx_len=256,precision=fp32"
    ):
        pipeline.load_program(out)


@pytest.mark.exhaustive
def test_exports_that_differ_only_in_their_graphs_share_weights_and_compile_apart(cli, sdk, tmp_path):
    sweep = ("-m", "model=llama", "hw=ai100", *SMALL, "full_batch_size=null,2")
    builds = cli("pack", *sweep, "--out", tmp_path / "pack", "--json").json["builds"]
    assert builds[0]["onnx_path"] != builds[1]["onnx_path"]
    assert len(list(tmp_path.glob("pack/**/model.onnx.data"))) == 1
    subprocess.run([tmp_path / "pack/compile.sh", sdk.root], cwd=tmp_path, check=True)
    sdk.plug_in()
    expected = tokens(builds[0]["path"])
    for each, slots in zip(builds, (1, 2), strict=True):
        with pipeline.load_program(each["path"], sdk_root=str(sdk.root)) as program:
            assert (program.slots, program.runner) == (slots, "Cloud AI 100 (device 0)")
        assert tokens(each["path"], sdk_root=str(sdk.root)) == expected


def test_a_sweep_with_a_failure_is_not_packed(cli, tmp_path):
    ran = cli("pack", "-m", "model=llama", *SMALL, "precision=fp32,int3", "--out", tmp_path / "pack")
    assert (ran.status, list(tmp_path.iterdir())) == (2, [])
