"""The AI 200: its flags, graphs of bf16 and their simulation, and sizing without figures of the card."""

import subprocess

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import pipeline
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.weight_table import WeightTable
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.ai100.inspecting import open_inspected
from stages.lib.targets.inspection import Inspection
from stages.lib.targets.shared.host import ort
from tests.stages.lib.targets.ai100.second_compiler import feeds_for
from tests.stages.lib.targets.ai100.standin.compiler import widened
from tests.stages.lib.targets.ai100.test_known_forms import fewest_layers, language_programs
from tests.support.checkpoints import write_config
from tests.support.real_sizes import REAL_SIZES

BF16 = ("hw=ai200", "precision=bf16")
LLAMA = (*fewest_layers("llama"), *BF16)
EXHAUSTIVE = pytest.mark.exhaustive


def flags(call):
    return {word.partition("=")[0] for word in call}


@pytest.mark.slow
def test_bf16_is_compiled_as_qefficient_does_it_and_runs_only_on_its_own_chip(build, sdk, tmp_path):
    (opening := tmp_path / "opening.txt").write_text("You answer in as few words as you can. " * 8)
    overrides = (*LLAMA, f"hw.sdk_root={sdk.root}")
    sdk.plug_in(chip="ai100")
    (folder,) = language_programs(build(*overrides, "until=compile"))
    with pipeline.load_program(folder, sdk_root=str(sdk.root)) as program:
        assert "no Cloud AI 200 card" in program.runner
    sdk.plug_in(chip="ai200")
    built = build(*overrides, f"prefixes=[{opening}]")
    assert built.validation["runner"].startswith("Cloud AI 200") and not built.validation["kl_is_estimate"]
    (call,) = sdk.calls
    assert {"-aic-hw-version=ai200", "-aic-num-cores=4"} < set(call)
    assert not flags(call) & {"-convert-to-fp16", "-custom-IO-list-file"}
    with pipeline.load_program(folder, sdk_root=str(sdk.root)) as program:
        assert program.generate([[5, 6, 7]], max_new_tokens=3, ignore_stop=True).outputs[0].token_ids
        assert not [note for note in program.notes if "prefix" in note]


def test_the_script_of_a_pack_names_the_chip_and_takes_no_older_compiler(cli, sdk, tmp_path):
    pack = tmp_path / "pack"
    assert cli("pack", *LLAMA, "hw.mxint8_kv_cache=true", "--out", pack).status == 0
    script = [pack / "compile.sh", sdk.root]
    subprocess.run(script, check=True, capture_output=True, cwd=tmp_path)
    assert "-aic-hw-version=ai200" in sdk.calls[0] and "-custom-IO-list-file" in flags(sdk.calls[0])
    sdk.install(compiler="qaic-exec")
    assert subprocess.run(script, check=False, capture_output=True, cwd=tmp_path).returncode
    ran = cli(*LLAMA, f"hw.sdk_root={sdk.root}", "hw.mos=1")
    assert ran.status == 2 and "knows no chip but the AI 100" in ran.stderr


def test_the_two_chips_share_an_export_in_fp16_but_no_program(build):
    small = (*fewest_layers("llama"), "until=compile")
    old, new = build(*small), build(*small, "hw.chip=ai200")
    assert old.onnx_path == new.onnx_path and old.step("compile").key != new.step("compile").key


def test_the_weights_are_bf16_and_its_simulation_costs_more_than_that_of_fp16(build):
    half, coarse = build(*fewest_layers("llama")), build(*LLAMA)
    stored = {each.weight.scheme.dtype for each in WeightTable.read(coarse.onnx_path.parent).weights}
    assert stored == {"bfloat16", "float32"}
    assert coarse.validation["kl_is_estimate"] and coarse.validation["kl"] > 10 * half.validation["kl"] > 0


@pytest.mark.parametrize(
    "model",
    [
        fewest_layers("llama"),
        pytest.param(fewest_layers("qwen3_5_moe"), marks=EXHAUSTIVE),
        pytest.param((*fewest_layers("qwen3_vl_moe"), "hw.experts=packed"), marks=EXHAUSTIVE),
    ],
    ids=lambda model: model[0],
)
def test_the_simulation_gives_what_the_compilers_graph_gives_with_every_bf16_result_rounded(build, model):
    (folder,) = language_programs(build(*model, *BF16, "until=compile"))
    spec, graph = ProgramSpec.read(folder), onnx.load(folder / "program.onnx", load_external_data=False)
    onnx.load_external_data_for_model(graph, str(folder.parent))
    feeds = feeds_for(spec, spec.specializations[0])
    for name in (name for name in feeds if feeds[name].dtype == np.float32):
        feeds[name] = feeds[name].astype(ml_dtypes.bfloat16).astype(np.float32)
    (expected,) = ort.InferenceSession(widened(graph)).run(["logits"], feeds)

    def logits(inspection):
        session = open_inspected(PartFiles.at(folder), RunOptions(), inspection).session
        session.write_state(states := {port.name: feeds[port.name] for port in spec.interface.states})
        return session.run({name: feeds[name] for name in feeds.keys() - states.keys()})["logits"]

    simulated = logits(Inspection(simulate=True))
    np.testing.assert_array_equal(simulated, expected)
    assert np.array_equal(simulated.astype(ml_dtypes.bfloat16), simulated)
    assert not np.array_equal(logits(Inspection(exact=True)), simulated)


def test_every_product_and_state_is_bf16_and_reads_its_weight_directly(build):
    (folder,) = language_programs(build(*LLAMA, "until=compile"))
    model = onnx.inliner.inline_local_functions(onnx.load(folder / "program.onnx", load_external_data=False))
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)).graph
    products = [node for node in graph if node.op_type == "MatMul"]
    states = [port for port in graph.inputs if port.name.startswith("past_")]
    assert {value.dtype for value in (*states, *(node.outputs[0] for node in products))} == {
        ir.DataType.BFLOAT16
    }
    assert sum(node.inputs[1].is_initializer() for node in products) == 8


@EXHAUSTIVE
@pytest.mark.parametrize(
    "overrides",
    [
        "qwen3_5_moe full_batch_size=2 speculation.method=mtp",
        "qwen3_vl_moe mode=disaggregated hw.num_devices=2 hw.prefill.partitions=2 hw.sub_functions=true",
        "qwen4_moe",
        "gpt_oss hw.sampler=guided hw.mxint8_kv_cache=true",
        "gemma2 hw.attention_block_size=16",
        "gpt2",
        "mamba2",
    ],
)
def test_other_families_and_forms_pass_validation_on_the_stand_in(build, sdk, overrides):
    sdk.plug_in(4, chip="ai200")
    shapes = ("prefill_seq_len=16", "ctx_len=320", "image_sizes=[[128,192]]", f"hw.sdk_root={sdk.root}")
    assert (
        build(*f"model={overrides}".split(), *BF16, *shapes).validation["runner"].startswith("Cloud AI 200")
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("hw=ai100 precision=bf16", "not 'bf16'"),
        ("hw=ai200 precision=bf16 hw.fp32_nodes=auto", "bf16 has the range of float32"),
        ("hw=ai200 hw.num_devices=auto", "Give hw.device_memory_gib"),
        ("hw=ai200 ctx_len=auto", "has no figures for"),
    ],
)
def test_what_the_chip_lacks_is_refused_by_name(cli, overrides, words):
    ran = cli("plan", "model=llama", *overrides.split())
    assert ran.status == 2 and words in ran.stderr


def test_a_plan_gives_no_figure_of_the_card_until_the_user_does(cli, tmp_path):
    config = write_config(tmp_path, REAL_SIZES["Qwen3.5-35B-A3B"])
    asked = ("plan", f"model={config}", "hw.num_devices=2", "hw.partitions=2", "speculation.method=lookup")
    ran = cli(*asked, *BF16, "--json", "--report", tmp_path / "r.csv", "--report", tmp_path / "r.html")
    (plan,) = ran.json["builds"]
    unknown = plan["sizing"][0]
    assert plan["cards"] is unknown["capacity_bytes"] is unknown["decode"]["max_tokens_per_s"] is None
    assert "None" not in ran.stderr and "Give hw.device_memory_gib" in ran.stderr
    assert sum(each["weights_bytes"] for each in unknown["partitions"]) == pytest.approx(2 * 35e9, rel=0.03)
    figures = ("hw.device_memory_gib=64", "hw.core_tflops=1000", "hw.device_gb_per_s=100")
    known = cli(*asked, *BF16, *figures, "--json").json["builds"][0]["sizing"][0]
    step = known["decode"]
    assert step["max_tokens_per_s_at_full_context"] == pytest.approx(100e9 / step["bytes_read"], rel=1e-3)
    assert known["capacity_bytes"] == 2**36 and known["guessing"]
