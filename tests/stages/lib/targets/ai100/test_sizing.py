"""Sizing, against the figures that can be worked out by hand for Qwen3.5-35B-A3B."""

import csv
import json
import math
import re

import pytest

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from tests.support.checkpoints import write_config
from tests.support.real_sizes import REAL_SIZES

LONG = ("hw=ai100_ultra", "ctx_len=32768", "mode=disaggregated", "precision=mxfp6")


@pytest.fixture(scope="module")
def plan(cli, tmp_path_factory):
    folder = write_config(tmp_path_factory.mktemp("35b"), REAL_SIZES["Qwen3.5-35B-A3B"])
    return lambda *words: cli("plan", f"model={folder}", *words, "--json")


def sized(build):
    return {sizing["part"]: sizing for sizing in build["sizing"]}


def test_the_large_model_is_planned_in_full_and_its_figures_are_called_calculated(plan):
    ran = plan(*LONG)
    assert ran.status == 0 and "Calculated for each device, not measured" in ran.stderr
    programs = sized(ran.json["builds"][0])
    assert {part: each["devices"] for part, each in programs.items()} == {
        "prefill": 4,
        "decode": 4,
    }
    # Ten layers hold two heads of 256, each stored twice, so a device has one head's keys and values.
    recurrent = 30 * (32 * 128 * 128 + 8192 * 4) * 2 // 4
    assert programs["decode"]["state_bytes"] == 10 * 2 * 256 * 32768 * 2 + recurrent
    assert programs["prefill"]["decode"] is None is programs["decode"]["prefill"]
    step = programs["decode"]["decode"]
    assert step["bytes_read"] == pytest.approx(2.35e9 + 4 * programs["decode"]["state_bytes"], rel=0.02)
    assert step["max_tokens_per_s_at_full_context"] == pytest.approx(4 * 137e9 / step["bytes_read"])
    assert step["max_tokens_per_s"] > 1.3 * step["max_tokens_per_s_at_full_context"]


def test_each_form_of_experts_has_its_own_work(plan):
    ran = plan("-m", "hw=ai100_ultra", "precision=mxfp6", "hw.experts=dense,gathered")
    dense, gathered = (sized(build)["lang"]["prefill"] for build in ran.json["builds"])
    assert dense["flops"] - gathered["flops"] == pytest.approx(8.25e12 - 0.26e12, rel=0.01)
    assert gathered["bytes_read"] - dense["bytes_read"] == pytest.approx(3 * 25.8e9, rel=0.01)


def test_auto_takes_the_fewest_devices_that_hold_each_program(plan):
    ran = plan(
        "-m", "hw=ai100", "hw.num_devices=auto", "precision=fp16,mxfp6", "full_batch_size=1,64", *LONG[1:3]
    )
    counts = []
    for build in ran.json["builds"]:
        decode = sized(build)["decode"]
        total = sum(decode[f"{kind}_bytes"] for kind in ("weights", "state", "activation"))
        assert total <= decode["capacity_bytes"]
        counts.append(decode["devices"])
    assert counts == [4, 8, 1, 4] and "the fewest that fit" in ran.stderr
    assert "give hw.num_devices=4" in plan("hw=ai100", "hw.num_devices=3").stderr


def test_a_refusal_names_a_count_that_the_sdk_has_and_the_other_remedies(plan):
    words = (
        "hw=ai100_ultra",
        "precision=mxfp6",
        "full_batch_size=16",
        "ctx_len=262144",
        "mode=disaggregated",
    )
    error = plan(*words).json["builds"][0]["error"]
    assert "Try hw.num_devices=8, or hw.mxint8_kv_cache=true, or hw.replicate_kv_heads=false" in error
    assert plan(*words, "hw.num_devices=8").status == 0


@pytest.mark.parametrize(
    ("key", "other", "step"),
    [("ctx_len", "full_batch_size=32", 128), ("full_batch_size", "ctx_len=32768", 1)],
)
def test_auto_takes_the_most_that_fits_these_cards(plan, key, other, step):
    words = ("hw=ai100_ultra", "precision=mxfp6", "mode=disaggregated", other)
    chosen = int(re.search(rf"{key}=auto takes (\d+)", plan(*words, f"{key}=auto").stderr)[1])
    builds = plan("-m", *words, f"{key}={chosen},{chosen + step}").json["builds"]
    totals = [
        max(s["weights_bytes"] + s["state_bytes"] + s["activation_bytes"] for s in build["sizing"])
        for build in builds
    ]
    assert totals[0] <= 30 * 2**30 < totals[1]


def test_a_build_takes_the_sizes_that_auto_chooses(build):
    words = ("model=llama", "hw=ai100", "until=compile")
    limit = ModelFacts.read((longest := build(*words, "ctx_len=auto")).step("load").path).max_context
    assert longest.step("compile").key == build(*words, f"ctx_len={limit}").step("compile").key
    most = build(*words, "full_batch_size=auto", "kv_cache_batch_size=3").step("compile").path
    assert ProgramSpec.read(most).shapes.full_batch_size == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("hw=cpu ctx_len=auto", "has no figures for. Give a number"),
        ("hw=ai100 ctx_len=auto full_batch_size=auto", "only one of them can be auto"),
        ("hw=ai100 full_batch_size=auto", "Try hw.num_devices=4"),
    ],
)
def test_auto_is_refused_where_it_has_no_answer(plan, words, message):
    ran = plan(*words.split())
    assert ran.status == 2 and message in ran.stderr


def test_a_plan_totals_the_cards_of_a_disaggregated_build_and_reports_them(plan, tmp_path):
    reports = [word for ending in ("md", "csv", "html") for word in ("--report", tmp_path / f"plan.{ending}")]
    ran = plan(
        "-m", *LONG, "hw.prefill.partitions=2", "hw.decode.num_devices=auto", "full_batch_size=1,64", *reports
    )
    assert [(build["devices"], build["cards"]) for build in ran.json["builds"]] == [(5, 2), (8, 2)]
    assert "5 devices, on 2 cards" in ran.stderr
    assert [row["devices"] for row in csv.DictReader((tmp_path / "plan.csv").read_text().splitlines())] == [
        "5",
        "8",
    ]
    text = (tmp_path / "plan.md").read_text()
    assert all(
        each in text for each in ("nothing was built", "| 32768 | 64 | 8 | 2 |", "prefill, layers 0 to")
    )
    assert "succeeded" not in text and "### Stages" not in text


def test_a_model_that_no_number_of_devices_holds_is_refused(plan):
    ran = plan("hw=ai100", "hw.num_devices=auto", "hw.device_memory_gib=0.5")
    assert ran.status == 2 and "more devices than one program can span" in ran.stderr


def test_activations_that_do_not_fit_get_a_note_and_no_refusal(plan):
    ran = plan("hw=ai100", "precision=mxfp6", "prefill_seq_len=4096", "hw.experts=dense")
    assert ran.status == 0 and "With its activations, the lang program" in ran.stderr


def test_the_state_is_that_of_the_built_program_and_reports_give_the_figures(cli, tmp_path):
    words = (
        "model=gemma2",
        "hw=ai100",
        "hw.num_devices=auto",
        "hw.device_memory_gib=0.002",
        "until=compile",
        "--json",
    )
    ran = cli(*words, "--report", tmp_path / "a.csv", "--report", tmp_path / "a.md")
    program = tmp_path / next(s["path"] for s in ran.json["builds"][0]["stages"] if s["stage"] == "compile")
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert json.loads((program / "devices.json").read_text())["num_devices"] == int(row["lang_devices"]) > 1
    spec = ProgramSpec.read(program)
    elements = sum(math.prod(port.sized(spec.specializations[0])) for port in spec.interface.states)
    assert int(row["state_bytes"]) == pytest.approx(2 * elements, abs=16)
    assert float(row["decode_calculated_max_tokens_per_s"]) > 0
    assert "Work and ceilings" in (tmp_path / "a.md").read_text()


def test_a_tower_is_sized_by_the_attention_of_its_largest_image(cli):
    words = (
        "plan",
        "-m",
        "model=qwen3_vl_moe",
        "hw=ai100",
        "image_sizes=[[64,64]],[[64,64],[64,128]]",
        "--json",
    )
    small, large = (sized(build)["vision"] for build in cli(*words).json["builds"])
    assert large["activation_bytes"] == 4 * small["activation_bytes"] > 0 == large["state_bytes"]


def test_a_word_other_than_auto_is_refused(cli):
    assert "Did you mean auto" in cli("hw=ai100", "hw.num_devices=atuo").stderr
