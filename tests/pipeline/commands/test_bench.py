import csv

import pytest

from stages.lib.models.miniatures import write_miniature

QUICK = ("--repeats", 2, "--warmup", 0, "--max-new-tokens", 4)


def test_a_sweep_is_timed_and_reported_and_a_failed_member_stops_no_other(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_miniature("llama", tmp_path / "<b>x")
    reports = ("--report", "new/sweep.html", "--report", "sweep.md", "--report", "sweep.CSV")
    ran = cli("bench", "-m", "model=<b>x", "ctx_len=64,4,256", "--json", *QUICK, *reports)
    assert ran.status == 2
    assert "no room for a prompt" in ran.stderr

    small, refused, large = ran.json["builds"]
    assert (refused["ok"], refused["bench"]) == (False, None)
    for build, lengths in ((small, [32, 60]), (large, [32, 252])):
        measurements = build["bench"]["measurements"]
        assert [measurement["prompt_tokens"] for measurement in measurements] == lengths
        for spread in (spread for each in measurements for spread in each["metrics"].values()):
            assert 0 < spread["min"] <= spread["median"] <= spread["max"]

    page = (tmp_path / "new" / "sweep.html").read_text()
    assert page.count("<svg") == 5
    for text in (page, (tmp_path / "sweep.md").read_text()):
        assert "&lt;b&gt;x" in text
        assert "<b>" not in text.replace("    python -m pipeline bench -m 'model=<b>x'", "")
    with (tmp_path / "sweep.CSV").open() as stream:
        rows = list(csv.DictReader(stream))
    assert [row["ctx_len"] for row in rows] == ["64", "64", "4", "256", "256"]
    assert int(rows[-1]["state_bytes"]) == 4 * int(rows[0]["state_bytes"])


def test_figures_from_the_cpu_are_not_passed_off_as_a_cards(cli, tmp_path):
    ran = cli("bench", "model=llama", "hw=ai100", "seq=short", *QUICK, "--report", tmp_path / "r.md")
    assert "not a card" in ran.stdout
    assert "Timed on" in (text := (tmp_path / "r.md").read_text()) and "not a card" in text


def test_a_build_is_reported_also_where_builds_fail_at_once(cli, tmp_path):
    report = tmp_path / "report.md"
    ran = cli("-m", "model=llama,absent/", "precision=fp32,fp8", "until=load", "--report", report)
    assert ran.status == 2
    assert "4 builds that differ in model and precision. 3 failed." in report.read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("report.pdf", ".html, .md, .csv"),
        ("folder.md", "cannot be written"),
        ("file/r.md", "cannot be written"),
    ],
)
def test_a_report_that_could_not_be_written_is_refused_before_the_build(cli, tmp_path, name, message):
    (tmp_path / "folder.md").mkdir()
    (tmp_path / "file").touch()
    ran = cli("model=llama", f"cache.dir={tmp_path / 'cache'}", "--report", tmp_path / name)
    assert (ran.status, message in ran.stderr, (tmp_path / "cache").exists()) == (2, True, False)
