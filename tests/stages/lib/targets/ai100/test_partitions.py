"""Pipelines: how layers are shared out, the file that says so, and chunks in flight on the stand-in card."""

import json
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import pipeline
from tests.stages.lib.targets.ai100.standin import compiler as standin
from tests.support.checkpoints import write_config
from tests.support.real_sizes import REAL_SIZES

SHAPES = ("hw=ai100", "prefill_seq_len=16", "ctx_len=256", "image_sizes=[[128,192]]", "until=compile")
HYBRID = ("model=qwen3_5_moe", "model.layers=4", "model.vision=false")
VISION = ("model=qwen3_vl_moe", "model.layers=4")
TWO = ("hw.num_devices=2", "hw.partitions=2")
PROMPTS = [np.random.default_rng(length).integers(0, 500, length).tolist() for length in (150, 1, 20)]


@pytest.fixture
def answer(build, sdk):
    """Return the tokens of a build on the card, and the most runs that were in flight at once."""
    sdk.plug_in(4)

    def answer(overrides, prompts, **options):
        path = build(*SHAPES, f"hw.sdk_root={sdk.root}", *overrides).step("compile").path
        with pipeline.load_program(path, sdk_root=str(sdk.root)) as program:
            (in_flight := sys.modules["qaicrt"].in_flight).clear()
            outputs = program.generate(prompts, max_new_tokens=5, ignore_stop=True, **options).outputs
        return [output.token_ids for output in outputs], max(in_flight)

    return answer


@pytest.fixture(scope="module")
def two(build):
    return build(*SHAPES, *HYBRID, *TWO).step("compile").path


def contents(program):
    return json.loads((program / "partitions.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("model", [HYBRID, VISION], ids=["hybrid", "vision"])
def test_partitions_change_no_token_and_their_chunks_overlap(answer, model, tmp_path):
    prompts, options = PROMPTS, {}
    if model == VISION:
        Image.effect_mandelbrot((192, 128), (-2, -1, 1, 1), 50).save(photo := tmp_path / "photo.png")
        prompts, options = ["Where is it? " * 12], {"images": [photo]}
    counts = [(f"hw.num_devices={n}", f"hw.partitions={n}") for n in (1, 2, 4)]
    tokens, in_flight = zip(*(answer((*model, *each), prompts, **options) for each in counts), strict=True)
    assert tokens[0] == tokens[1] == tokens[2]
    assert in_flight == (1, 3, 5)


@pytest.mark.slow
def test_a_pipeline_prefills_for_a_decode_program_that_is_sliced(answer):
    split = ("mode=disaggregated", "hw.num_devices=2", "hw.prefill.partitions=2", "hw.sub_functions=true")
    assert answer((*HYBRID, *split), PROMPTS) == (answer(HYBRID, PROMPTS)[0], 3)


@pytest.mark.slow
def test_chunks_overlap_where_the_card_samples(answer):
    assert answer((*HYBRID, *TWO, "hw.sampler=device"), PROMPTS) == (answer(HYBRID, PROMPTS)[0], 3)


def test_a_run_that_fails_in_flight_fails_its_call_and_no_later_one(build, sdk, monkeypatch):
    sdk.plug_in(2)
    path = build(*SHAPES, f"hw.sdk_root={sdk.root}", *HYBRID, *TWO).step("compile").path
    with pipeline.load_program(path, sdk_root=str(sdk.root)) as program:
        runtime, options = sys.modules["qaicrt"], {"max_new_tokens": 3, "reuse_prefix": False}
        expected = program.generate(PROMPTS[:1], **options).outputs[0].token_ids
        with monkeypatch.context() as patch, pytest.raises(pipeline.StageError, match="could not run"):
            patch.setattr(runtime.ExecObj, "compute", lambda _: runtime.QStatus.QS_ERROR)
            program.generate(PROMPTS[:1], **options)
        assert program.generate(PROMPTS[:1], **options).outputs[0].token_ids == expected


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda first, second: (first, second[:-1]), "is in no partition"),
        (lambda first, second: (first, [first[-1], *second]), "is named twice"),
        (lambda first, second: (first, second[::-1]), "is out of order"),
        (lambda first, second: (second, first), "is out of order"),
    ],
)
def test_the_stand_in_refuses_a_wrong_list_of_nodes(two, capsys, edit, words):
    model = onnx.load(two / "program.onnx", load_external_data=False)
    lists = [partition["nodeList"] for partition in contents(two)["partitions"]]
    standin.check_node_lists(lists, model, {})
    with pytest.raises(SystemExit):
        standin.check_node_lists(edit(*lists), model, {})
    assert words in capsys.readouterr().err


def test_a_file_of_your_own_is_taken_and_counts_by_its_content(build, two, tmp_path):
    def compiled(name, encoding="utf-8"):
        (tmp_path / name).write_text(json.dumps(own), encoding)
        return build(*SHAPES, *HYBRID, f"hw.partition_file={tmp_path / name}").step("compile")

    own = contents(two)
    first = compiled("a.json")
    assert compiled("b.json", "utf-8-sig").key == first.key
    own["partitions"][1]["devices"].append({"deviceId": 2, "numCores": 16})
    edited = compiled("a.json")
    assert edited.key != first.key and contents(edited.path) == own
    vllm = json.loads((edited.path / "vllm.json").read_text())["engine_args"]["additional_config"]
    assert (vllm["device_group"], vllm["override_qaic_config"]["stages"]) == ([0, 1, 2], 2)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{", "", "is not a partition file"),
        ('"devices": [{', '"cards": [{', "it lacks 'devices'"),
        ('"deviceId": 1', '"deviceId": 0', "each in one partition"),
        ('"numCores": 16', '"numCores": 8', "hw.num_cores is 16"),
        ('"layer.', '"/model/layers.', "written for another graph"),
        ('"layer.3', '"layer.9', "has 10 layers, and the model has 4"),
    ],
)
def test_a_file_that_does_not_suit_is_refused_with_the_cause(cli, two, tmp_path, old, new, words):
    (tmp_path / "own.json").write_text(json.dumps(contents(two)).replace(old, new))
    ran = cli(*SHAPES, *HYBRID, f"hw.partition_file={tmp_path / 'own.json'}")
    assert ran.status == 2 and words in ran.stderr


@pytest.mark.parametrize(("name", "layers"), [("Qwen3.5-397B-A17B", 60), ("Qwen3-VL-235B-A22B", 94)])
def test_the_largest_models_are_planned_as_pipelines(cli, tmp_path, name, layers):
    words = ("plan", f"model={write_config(tmp_path, REAL_SIZES[name])}", "hw=ai100_ultra", "--json")
    ran = cli(*words, "-m", "precision=mxfp6", "hw.num_devices=16", "hw.partitions=1,4")
    assert ran.status == 0, ran.stderr
    sliced, piped = (build["sizing"][0] for build in ran.json["builds"])
    assert sum(partition["layers"] for partition in piped["partitions"]) == layers
    assert len({round(build["device_weights_bytes"], -3) for build in ran.json["builds"]}) == 1
    # All partitions work on a prompt at once, and only one at a time on a decode step.
    for run, share in (("prefill", 1), ("decode", 1 / 4)):
        assert piped[run]["max_tokens_per_s"] / sliced[run]["max_tokens_per_s"] == pytest.approx(
            share, rel=0.1
        )
    if layers == 60:  # In fp16 it is too large for the 16 devices of one partition.
        remedy = cli(*words).json["builds"][0]["error"].partition("Try ")[2].partition(",")[0]
        assert "hw.partitions" in remedy and cli(*words, *remedy.split()).status == 0


def test_layers_are_shared_out_by_their_work_unless_memory_forbids(cli, tmp_path):
    """The output matrix is read as much as several layers are. The embedding only takes room."""
    model = f"model={write_config(tmp_path, REAL_SIZES['Qwen3.5-0.8B'])}"
    ran = cli("plan", "-m", model, "hw=ai100", *TWO, "hw.device_memory_gib=30,1.1", "--json")
    roomy, tight = ([p["layers"] for p in build["sizing"][0]["partitions"]] for build in ran.json["builds"])
    assert ran.status == 0 and roomy[0] > tight[0] >= 12
