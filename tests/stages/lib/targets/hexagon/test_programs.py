"""Miniatures are compiled by Qualcomm's compiler, and their binaries run on its emulator."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import pipeline
from stages.errors import InputError, ValidationError
from stages.lib.probes.statistics import relative_error
from stages.lib.runtime.spans import Span
from stages.lib.targets.hexagon import dialect, installation, provider, rewrites
from stages.lib.targets.hexagon.layout import Layout
from stages.lib.targets.hexagon.options import CHIPS
from tests.pipeline.server.running import as_command
from tests.support.checkpoints import miniature, one_pass, pretrained, resized
from tests.support.hexagon import FP16_TOLERANCE
from tests.support.quantised import quantised

pytestmark = [pytest.mark.usefixtures("compiler"), pytest.mark.slow]
SMALL = ("hw=hexagon", "prefill_seq_len=16", "ctx_len=256")
FAMILIES = {
    "qwen3_moe": ("model=qwen3_moe", "model.layers=1"),
    # These are the overrides of the suite that every target passes, so that it is built once.
    "qwen3_5_moe": ("model=qwen3_5_moe", "model.layers=3", "image_sizes=[[64,96]]", "full_batch_size=2"),
    "qwen3_vl_moe": ("model=qwen3_vl_moe", "model.layers=2", "image_sizes=[[64,96]]"),
}
PROMPT = list(range(30, 51))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return miniature("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def expected(llama):
    return one_pass(pretrained(llama), PROMPT)


def assert_all_on_the_npu(built):
    """Each piece of each program is one call of the NPU, and validation has nothing to list."""
    for binaries in built.programs.values():
        for piece in binaries.rglob("*.onnx"):
            assert [node.op_type for node in onnx.load(piece).graph.node] == ["EPContext"], piece
    assert not [note for note in built.validation["notes"] if "to the CPU" in note]


def logits_of_every_token(path):
    """Return those of a whole chunk, a padded one and two decode steps."""
    with pipeline.load_program(path) as program:
        spans = [Span(ids) for ids in (PROMPT[:-2], PROMPT[-2:-1], PROMPT[-1:])]
        return np.concatenate([program.sequences.extend({0: span}, "all")[0] for span in spans])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_validates_on_its_binary_and_decodes_in_one_piece(build, family):
    built = build(*SMALL, *FAMILIES[family])
    report = built.validation
    assert "emulator" in report["runner"] and not report["kl_is_estimate"] and not report["warnings"]
    assert 0 < report["kl"] < 0.01 and any("recipe (47 tokens)" in note for note in report["notes"])
    assert Layout.read(built.programs["lang_qpc_path"]).variants[1].pieces == ("decode",)
    assert_all_on_the_npu(built)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("model", ["llama", *FAMILIES])
def test_a_whole_miniature_validates_in_each_precision(build, model, precision):
    assert_all_on_the_npu(build(*SMALL, f"model={model}", f"precision={precision}", "image_sizes=[[64,96]]"))


def test_prefill_and_decode_share_one_copy_of_the_weights(build, llama, expected):
    built = build(*SMALL, f"model={llama}")
    assert_all_on_the_npu(built)
    (shared,) = built.programs["lang_qpc_path"].glob("*.bin")
    alone = built.programs["lang_qpc_path"] / "host" / "decode_qnn.bin"
    assert shared.stat().st_size < 1.2 * alone.stat().st_size
    assert relative_error(logits_of_every_token(built.step("compile").path), expected).max() < FP16_TOLERANCE


def test_a_model_that_is_too_large_for_one_binary_is_cut_by_layers(build, llama, expected):
    built = build(*SMALL, f"model={llama}", "hw.binary_size=600K", "until=compile")
    layout = Layout.read(binaries := built.programs["lang_qpc_path"])
    assert len(layout.binaries) == len(list(binaries.glob("*.bin"))) > 1
    for piece in binaries.parent.glob("pieces/*.onnx"):
        assert (
            sum(value.const_value.nbytes for value in ir.load(piece).graph.initializers.values()) < 600 * 1024
        )
    assert relative_error(logits_of_every_token(built.step("compile").path), expected).max() < FP16_TOLERANCE


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["qwen3_vl_moe", "qwen3_5_moe", "gemma2"])
def test_images_recurrences_and_windows_survive_a_cut_at_every_layer(build, model):
    assert_all_on_the_npu(build(*SMALL, f"model={model}", "image_sizes=[[64,96]]", "hw.binary_size=1"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("weights", ["calibrated", "awq", "gptq-ordered"])
def test_calibrated_and_published_blocks_serve(build, tmp_path, weights):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 160, "hidden_size": 96}
    dense = resized("qwen2_moe", tmp_path, num_hidden_layers=1, layer_types=["full_attention"], **sizes)
    if weights == "calibrated":
        source = ("model=qwen3_moe", "model.layers=1", "quantize.calibration=self")
    else:
        source = (f"model={quantised(dense, weights, tmp_path).folder}",)
    built = build(*SMALL, *source, "precision=int4")
    assert any("no second rounding" in note for note in built.notes) == (weights != "calibrated")
    assert_all_on_the_npu(built)


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["x2_elite", "qcs8275", "qcs8550", "qcs9075"])
def test_each_chip_gets_a_binary_of_its_own(build, preset):
    default, other = (
        build("model=llama", "model.layers=1", *SMALL[1:], f"hw=hexagon{s}") for s in ("", f"_{preset}")
    )
    assert (
        other.onnx_path == default.onnx_path
        and other.programs["lang_qpc_path"] != default.programs["lang_qpc_path"]
    )
    chip = CHIPS["sc8480xp" if preset == "x2_elite" else preset]
    assert Layout.read(other.programs["lang_qpc_path"]).provider_options["soc_model"] == str(chip.soc_model)


def test_validation_lists_the_nodes_that_are_left_to_the_cpu(build, monkeypatch, tmp_path):
    monkeypatch.delitem(rewrites._REWRITES, "GatherND")
    built = build(*SMALL, "model=llama", "model.layers=1", f"cache.dir={tmp_path}")
    assert any(
        "prefill.onnx, the compiler left 1 GatherND to the CPU" in n for n in built.validation["notes"]
    )


@pytest.mark.exhaustive
def test_a_fault_of_the_compiler_is_not_taken_for_the_cost_of_int4(build, monkeypatch, tmp_path):
    monkeypatch.setattr(dialect, "_in_one_batch", lambda op, x, compute: compute(x))
    with pytest.raises(ValidationError, match=r"graph is right.*budget of 0\.01\..*emulator"):
        build(*SMALL, "model=qwen3", "model.layers=1", "precision=int4", f"cache.dir={tmp_path}")


@pytest.mark.exhaustive
def test_a_mixture_that_one_near_tie_sends_past_the_budget_runs_every_probe(build):
    report = build(*SMALL, "model=mixtral", "batch_size=2").validation
    assert any("essay (255 tokens)" in note for note in report["notes"])


PLAIN = """
import json, sys
import numpy as np, onnxruntime as ort, onnxruntime_qnn as qnn
folder, ids = sys.argv[1], json.loads(sys.argv[2])
ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
options = json.load(open(f"{folder}/pieces.json"))["provider_options"]
settings = ort.SessionOptions()
settings.add_provider_for_devices(devices, options | {"backend_path": qnn.get_qnn_htp_path()})
session = ort.InferenceSession(f"{folder}/host/decode.onnx", settings)
state = {port.name: np.zeros(port.shape, np.float16) for port in session.get_inputs() if "past" in port.name}
for position, token in enumerate(ids):
    feeds = {"input_ids": np.array([[token]]), "position_ids": np.array([[position]])}
    logits, *new = session.run(["logits", *(f"{name}_RetainedState" for name in state)], feeds | state)
    state = dict(zip(state, new))
print(logits.ravel().tolist())
"""


def test_a_pack_holds_only_binaries_and_opens_in_plain_onnx_runtime(cli, llama, expected, tmp_path):
    assert cli("pack", *SMALL, f"model={llama}", "--out", tmp_path / "pack").status == 0
    pack = shutil.move(tmp_path / "pack", tmp_path / "moved")
    assert not list(pack.rglob("model.onnx*"))
    (work := tmp_path / "work").mkdir()

    def output_of(*command):
        return subprocess.run([sys.executable, *command], cwd=work, capture_output=True, check=True).stdout

    plain = output_of("-c", PLAIN, pack / "language/lang/qpc", json.dumps(PROMPT[:3])).splitlines()[-1]
    assert relative_error(np.array(json.loads(plain)), expected[2]) < FP16_TOLERANCE
    # In a new process the emulator would print a line of its own before the JSON.
    asked = "--program", pack, "--prompt", "Hello", "--max-new-tokens", "2", "--json"
    assert "emulator" in json.loads(output_of("-m", "pipeline", "generate", *asked))["runner"]
    assert not list(work.iterdir())


def test_an_evaluation_runs_the_binary(cli, llama, tmp_path):
    (text := tmp_path / "text.txt").write_text("The river rose in the night, and the bridge was closed.")
    ran = cli("evaluate", *SMALL, f"model={llama}", f"evaluate.data={text}", "--json")
    assert ran.status == 0, ran.stderr
    assert "emulator" in json.loads(ran.stdout)["builds"][0]["evaluation"]["runner"]


def test_it_is_planned_and_served(build, cli, llama):
    build(*SMALL, f"model={llama}")
    assert cli("plan", *SMALL, f"model={llama}").status == 0
    with as_command("serve", *SMALL, f"model={llama}") as server:
        status, answer = server.fetch(
            "/v1/completions", {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True}
        )
        assert (status, answer["usage"]["completion_tokens"]) == (200, 2) and "emulator" in server.banner


def test_the_lock_file_pins_the_binary(cli, tmp_path):
    lock = ("--lock-file", tmp_path / "lock.json")
    overrides = (*SMALL, "model=llama", "model.layers=1", "until=compile", "hw.host_binaries=false")
    assert cli("lock", *overrides, f"cache.dir={tmp_path / 'one'}", *lock).status == 0
    assert cli("--locked", f"cache.dir={tmp_path / 'one'}", *lock).status == 0
    again = cli("--locked", f"cache.dir={tmp_path / 'two'}", *lock)
    assert again.status == 1 and "other bytes in" in again.stderr and "prefill_qnn.bin" in again.stderr
    (program,) = (tmp_path / "one").glob("*/*/qpc-*")
    with pytest.raises(InputError, match=r"no NPU.*hw.host_binaries=true"):
        pipeline.load_program(program)


def test_with_an_npu_the_shared_binary_is_loaded_once_for_all_its_pieces(build, llama, monkeypatch):
    """No NPU is here, so this shows only what the provider is asked for."""
    built, asked = build(*SMALL, f"model={llama}"), []

    def on_the_emulator(path, options, entries, real=provider.open_graph):
        asked.append((path.relative_to(built.programs["lang_qpc_path"]).as_posix(), *entries.values()))
        return real(path.parent / "host" / path.name, options, {})

    monkeypatch.setattr(installation, "has_npu", lambda: True)
    monkeypatch.setattr(provider, "open_graph", on_the_emulator)
    with pipeline.load_program(built.step("compile").path) as program:
        assert program.runner == "the Hexagon NPU"
    assert asked == [("prefill.onnx", "1", "0"), ("decode.onnx", "1", "0"), ("all_logits.onnx", "1", "1")]
