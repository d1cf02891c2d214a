"""The reference takes its rounded weights from the export, and must not take over the export's faults."""

import shutil

import pytest

from stages.lib.ir import data_file, weight_source
from stages.lib.quantize import blocks, schemes
from stages.lib.quantize.blocks import Blocks
from tests.support.checkpoints import read_tensors, resized, write_tensors


def scales_too_large(patch):
    fit = blocks._fit_bytes

    def faulty(columns):
        steps, scale = fit(columns)
        return steps, scale * 1.02

    patch.setattr(blocks, "_fit_bytes", faulty)


def nibbles_swapped(patch):
    patch.setattr(Blocks, "pack", lambda self, v: v if self.bits == 8 else v[..., 1::2] | v[..., ::2] << 4)


def gate_and_up_not_interleaved(patch):
    patch.setattr(weight_source, "_shuffled", lambda values, runs: values)


def floats_cut_short(patch):
    encode = schemes.Floats.encode

    def faulty(self, rows):
        (stored,) = encode(self, rows)
        return ((stored.view("u2") & 0xFFF0).view("f2") if stored.itemsize == 2 else stored,)

    patch.setattr(schemes.Floats, "encode", faulty)


def last_expert_zeroed(patch):
    write = data_file._write_weight

    def faulty(sink, regions, pieces, scratch):
        pieces = list(pieces)
        if len(regions) > 1 and len(regions[1].shape) == 3:
            pieces[-1][1][-1] = 0
        write(sink, regions, pieces, scratch)

    patch.setattr(data_file, "_write_weight", faulty)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("shipped")


@pytest.mark.parametrize(
    ("fault", "overrides"),
    [
        (scales_too_large, ["precision=int8"]),
        (nibbles_swapped, ["precision=int4"]),
        (gate_and_up_not_interleaved, ["precision=int4"]),
        (last_expert_zeroed, ["precision=int4", "validate.layerwise=true"]),
        (floats_cut_short, ["hw=ai100"]),
    ],
)
@pytest.mark.slow
def test_a_fault_of_the_quantiser_or_the_writer_fails_validation(cli, cache, monkeypatch, fault, overrides):
    for folder in (*cache.glob("*/*Wrapper-*"), *cache.glob("*/reference-*")):
        shutil.rmtree(folder)
    fault(monkeypatch)
    ran = cli("model=mixtral", "model.layers=2", "ctx_len=64", *overrides, f"cache.dir={cache}", "--json")
    (build,) = ran.json["builds"]
    assert (ran.status, build["validation"]["ok"]) == (1, False)
    assert "The program is wrong. The stored " in build["error"]
    assert "by more than rounding" in build["error"]


def test_experts_that_no_probe_reaches_are_checked_in_float32(cli, tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 8, "num_local_experts": 256}
    folder = resized("mixtral", tmp_path, **sizes)
    tensors = read_tensors(folder)
    for name in tensors:
        if name.endswith(".gate.weight"):
            tensors[name][61:] = 0  # Some of the first 61 always score higher.
    write_tensors(folder, tensors)
    write = data_file._write_weight

    def faulty(sink, regions, pieces, scratch):
        pieces = list(pieces)
        if len(regions[0].shape) == 3:
            pieces[0][0][61:] = 0
        write(sink, regions, pieces, scratch)

    monkeypatch.setattr(data_file, "_write_weight", faulty)
    (build,) = cli(f"model={folder}", "ctx_len=32", f"cache.dir={tmp_path / 'cache'}", "--json").json[
        "builds"
    ]
    report = build["validation"]
    assert report["max_error"] < report["tolerance"] and not report["ok"]
    assert "The program is wrong. The stored model.layers.0.mlp.experts." in build["error"]
    assert report["weights_checked"] >= sum(tensor.numel() for tensor in tensors.values())


def test_a_sweep_of_ctx_len_runs_the_reference_once(build):
    first, second = (build("model=mistral", "precision=int4", f"ctx_len={length}") for length in (16, 96))
    assert second.step("reference").path == first.step("reference").path
    assert second.step("reference").status == "cached"


def test_exports_that_differ_only_in_their_graphs_share_a_reference(build):
    plain, slots = (
        build("model=gpt2", "hw=ai100", "until=reference", *more) for more in ([], ["full_batch_size=2"])
    )
    assert slots.step("export", "lang").path != plain.step("export", "lang").path
    assert slots.step("reference").key == plain.step("reference").key
