import csv
import json

import pytest

import pipeline
from stages.errors import ValidationError
from stages.lib.ir.interface import WEIGHTS_FILES
from stages.lib.probes import prose
from stages.lib.sizes import parse_size

TINY = "model=llama", "ctx_len=64", "quantize.tokens=1024"
HOSTILE = "</p><script>alert(1)</script> & sheep"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("choose") / "my notes.txt"
    path.write_text(f"{HOSTILE}\n\n{prose.ESSAY}{prose.RECIPE}{prose.CODE}")
    return f"evaluate.data={path}"


def weights(build):
    exports = (step.path for step in build.stages if step.stage == "export")
    return sum(path.stat().st_size for folder in exports for path in folder.glob(WEIGHTS_FILES))


def statuses(ran):
    return {step["status"] for build in ran.json["builds"] for step in build["stages"]}


def check_against_a_sweep(cli, build, limit, *overrides):
    """The sweep is of ordinary builds, and takes only their overrides from `choose`."""
    first, second = (cli("choose", *overrides, f"choose.max_size={limit}", "--json") for _ in range(2))
    assert first.status == 0, first.stderr
    assert statuses(second) == {"cached"} and "built nothing" in second.stderr
    assert second.json["candidates"] == first.json["candidates"]
    sweep = {each["name"]: build(*each["overrides"], "until=evaluate") for each in first.json["candidates"]}
    within = {
        name: each.evaluation["kl"] for name, each in sweep.items() if weights(each) <= parse_size(limit)
    }
    assert len(within) > 2
    assert first.json["winner"]["name"] == min(within, key=within.get)
    assert len(first.json["builds"]) <= len(sweep) / 2
    for each in first.json["candidates"]:
        assert each["size"] == pytest.approx(weights(sweep[each["name"]]), rel=0.03)


@pytest.mark.slow
def test_it_picks_what_a_sweep_would_in_half_the_builds_and_then_in_none(cli, build, text):
    check_against_a_sweep(cli, build, "400kB", *TINY, text)


@pytest.mark.exhaustive
def test_it_does_so_for_smollm2(cli, build, text):
    check_against_a_sweep(cli, build, "100MB", "model=smollm2_135m", "quantize.tokens=1024", text)


@pytest.mark.slow
def test_the_best_is_validated_packed_locked_and_reported(cli, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reports = [word for suffix in ("html", "md", "csv") for word in ("--report", f"r.{suffix}")]
    ran = cli("choose", *TINY, text, "choose.max_size=400 kB", "--out", "pack", "--json", *reports)
    assert (ran.status, ran.json["winner"]["name"]) == (0, "calibrated 400kB")
    assert [bool(build["validation"]) for build in ran.json["builds"]] == [False, True]
    assert "The best is calibrated 400kB. It loses least within choose.max_size=400kB" in ran.stderr
    assert sum(path.stat().st_size for path in tmp_path.glob(f"pack/**/{WEIGHTS_FILES}")) <= 400_000
    assert cli("generate", "--program", "pack", "--token-ids", "1,2", "--max-new-tokens", 2).status == 0
    assert (
        json.loads((tmp_path / "pipeline.lock").read_text())["overrides"] == ran.json["winner"]["overrides"]
    )
    assert statuses(cli("--locked", "--json")) == {"cached"}

    page = (tmp_path / "r.html").read_text()
    for shown in (
        "against size",
        "against speed",
        ">original<",
        ">max_size=400kB<",
        "calibrated 400kB (best)",
    ):
        assert shown in page
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
    assert not any("sheep" in (tmp_path / name).read_text() for name in ("r.md", "r.csv"))
    assert "not built: too large" in (tmp_path / "r.md").read_text()
    with (tmp_path / "r.csv").open() as stream:
        assert [row["outcome"] for row in csv.DictReader(stream)] == ["best", "within the limits"]


@pytest.mark.slow
def test_limits_that_contradict_each_other_are_told_apart_from_one_that_cannot_be_met(cli, text, tmp_path):
    both = cli("choose", *TINY, text, "choose.max_size=400kB", "choose.max_kl=0.002", "--json")
    assert (both.status, both.json["winner"], both.json["nearest"]) == (1, None, ["calibrated 400kB", "int8"])
    assert "The limits contradict each other" in both.json["error"]

    small = cli(
        "choose", *TINY, "choose.max_size=1kB", "--out", tmp_path / "p", "--report", tmp_path / "r.html"
    )
    assert (small.status, "built nothing" in small.stdout, (tmp_path / "p").exists()) == (1, True, False)
    assert "No candidate meets choose.max_size=1kB" in small.stderr
    assert "the nearest is calibrated 247kB" in (tmp_path / "r.html").read_text()


def test_with_only_a_limit_on_loss_the_smallest_wins_and_a_failed_one_does_not(cli, text, monkeypatch):
    given = "choose", *TINY, text, "choose.max_kl=1", "choose.calibrate=false", "--json"
    assert cli(*given).json["winner"]["name"] == "int4"

    from stages.validate import stage

    def fail_once(*_, **__):
        monkeypatch.undo()
        raise ValidationError("It is wrong.")

    monkeypatch.setattr(stage, "run", fail_once)
    found = cli(*given, "validate.max_kl=0.987").json
    assert [each["outcome"] for each in found["candidates"]][1:] == ["best", "failed"]


def test_a_speed_is_timed_once_and_brings_in_the_targets_options(cli):
    given = "choose", *TINY, "precision=int4", "choose.calibrate=false", "choose.max_ttft=0.0001ms", "--json"
    first, second, again = cli(*given), cli(*given), cli(*given, "--retime")
    assert [each["outcome"] for each in first.json["candidates"]] == ["too slow to start"] * 2
    assert "hw.fp16_kv_cache=true" in first.json["candidates"][1]["overrides"]
    assert first.json["candidates"] == second.json["candidates"] != again.json["candidates"]
    assert [each["name"] for each in cli(*given, "hw.fp16_kv_cache=false").json["candidates"]] == ["int4"]


@pytest.mark.slow
def test_without_a_card_the_loss_is_simulated_and_the_speed_calculated(cli):
    given = "choose", *TINY, "hw=ai100", "choose.calibrate=false", "--json"
    none = cli(*given, "choose.min_tokens_per_s=1e12").json
    rates = {each["name"]: each["speed"]["tokens_per_s"] for each in none["candidates"]}
    assert (none["builds"], none["nearest"]) == ([], [max(rates, key=rates.get)])

    found = cli(
        *given, f"choose.min_tokens_per_s={(rates['fp16'] + rates['fp16 + mxint8_kv_cache']) / 2}"
    ).json
    assert found["winner"]["name"] == "fp16 + mxint8_kv_cache"
    loss, speed = found["notes"]
    assert "simulated" in loss and "calculated" in speed and "not measured" in speed

    room = f"hw.device_memory_gib={700_000 / 2**30:.6f}"
    widest = cli(*given, "choose.max_size=1kB", room).json["candidates"][0]
    assert (widest["name"], widest["outcome"]) == ("fp16", "not built: refused")


@pytest.mark.slow
def test_a_calibrated_size_counts_the_copy_that_a_draft_head_reads(cli):
    given = "model=qwen3_5_moe", "ctx_len=64", "quantize.tokens=256"
    candidates = cli("choose", *given, "choose.max_size=1kB", "--json").json["candidates"]
    for each in (*(each for each in candidates if each["name"] == "int8"), candidates[2], candidates[-1]):
        size = weights(pipeline.build(*each["overrides"], "until=export").builds[0])
        assert size <= each["size"] if "calibrated" in each["name"] else 0.99 * size < each["size"] <= size


def test_a_sweeps_page_has_speeds_and_answers(cli, tmp_path):
    page = tmp_path / "r.html"
    ran = cli("-m", *TINY[:2], "precision=int8,int4", "--report", page, "--report-prompt", HOSTILE[:12])
    shown = page.read_text()
    assert (ran.status, shown.count("<mark>"), shown.count("<circle")) == (0, 2, 4)
    assert "&lt;/p&gt;&lt;script&gt;" in shown and "Speed was timed for a prompt of 32 tokens" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["choose"], "There is no limit to choose by"),
        (["choose.max_size=1GB"], "choose.max_size would have no effect here"),
        (["choose", "choose.max_kl=1", "until=export"], "remove until=export"),
        (["choose", "-m", "choose.max_kl=1,2"], "Give each key one value"),
        (["choose", "choose.max_kl=1", "evaluate.data=absent.txt"], "does not exist"),
        (["choose", "choose.max_kl=1", "precision=fp32", "quantize.max_size=1MB"], "needs integer weights"),
        (["choose", "choose.max_ttft=1s", "choose.prompt_tokens=60"], "leaves room for 32"),
        (["choose", "choose.max_ttft=1s", "hw=hexagon"], "no device to time hexagon on"),
        (["choose", "choose.max_kl=1", "--report-prompt", "Hi"], "Add --report FILE.html"),
        (["choose", "choose.max_ttft=1s", "hw=ai200"], "its speed cannot be calculated"),
    ],
)
def test_what_cannot_be_meant_is_refused_before_anything_is_exported(cli, arguments, message):
    ran = cli(*arguments, *TINY)
    assert (ran.status, message in ran.stderr, "Building export" in ran.stderr) == (2, True, False)
