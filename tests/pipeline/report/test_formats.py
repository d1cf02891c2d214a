import csv
import io
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations

import pytest
from markdown_it import MarkdownIt

from pipeline.figures import Speed
from pipeline.report import markdown, page, spreadsheet
from pipeline.report.content import Bench, ReportedBuild, SweepReport
from pipeline.report.plots import Plot
from pipeline.report.scatter import scatters
from pipeline.report.tables import METRICS
from pipeline.results import Build, Step
from pipeline.units import figure
from stages.errors import ValidationError
from stages.lib.runtime.results import Measurement, Spread
from stages.lib.sizes import format_sizes

NAMES = [
    "<b>x",
    '"><script>alert(1)</script>',
    "a|b *c* _d_ `e` [f](g) &amp; \\",
    "=1+1",
    "mod\u00e8le, \u6a21\u578b",
]
PASSED = {"ok": True, "max_error": 2e-5, "tolerance": 1e-3, "kl": 0.004, "max_kl": 0.01, "top1": 0.985}
PASSED |= {"kl_is_estimate": True, "not_covered": ["a card"]}


def entry(name, scale=1, model="tiny"):
    steps = [Step("export", "lang", "k", "built", None, 3.14), Step("compile", "lang", "k", "cached", None)]
    measurements = [
        Measurement(prompt, size, 32, 1, 3, dict.fromkeys(METRICS, Spread(scale * size, size / 2, 4 * size)))
        for prompt, size in (("short", 32), ("full", 480))
    ]
    build = Build([], model, steps, validation=PASSED, notes=[f"About {model}."])
    return ReportedBuild(
        name, {"ctx_len": 512 * scale}, build, (2**20, scale * 2**20), Bench("a CPU", measurements)
    )


def failed(name, error):
    validation = {"ok": False, "max_error": float("nan"), "tolerance": 1e-3, "kl": None}
    return ReportedBuild(name, {}, Build([], validation=validation, failure=ValidationError(error)))


def report(*entries):
    return SweepReport("python -m pipeline", ["ctx_len"], list(entries))


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    @property
    def structure(self):
        return [(tag, list(attributes)) for tag, attributes in self.tags]


def as_page(content):
    return Parsed(page.render(content))


def as_summary(content):
    return Parsed(
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown.render(content))
    )


def as_rows(content):
    return list(csv.DictReader(io.StringIO(spreadsheet.render(content).removeprefix("\ufeff"))))


@pytest.mark.parametrize("view", [as_page, as_summary])
def test_stages_validation_speed_memory_and_failures_are_shown(view):
    texts = view(report(entry("ctx_len=512"), failed("ctx_len=9", "It overflows."))).texts
    assert {
        "2 builds that differ in ctx_len. 1 failed.",
        "Timed on a CPU.",
        "built (3.1 s)",
        "cached",
        "2e-05 (limit 0.001)",
        "nan (limit 0.001)",
        "0.004 (limit 0.01), estimated",
        "98.5%",
        "a card",
        "480 + 32",
        "480 (240 to 1,920)",
        "2.1 MB",
        "ctx_len=9 failed",
        "It overflows.",
    } <= set(texts)


@pytest.mark.parametrize("view", [as_page, as_summary])
@pytest.mark.parametrize("name", NAMES)
def test_names_and_errors_stay_text(view, name):
    def shown(text):
        return view(replace(report(entry(text, model=text), failed(text, f"```\n{text}")), command=text))

    assert shown(name).structure == shown("plain").structure
    assert {name, f"Benchmark of {name}", f"About {name}.", f"```\n{name}"} <= set(shown(name).texts)


def test_the_page_loads_nothing():
    text = page.render(report(entry("a")))
    assert not [word for word in ("src=", "href=", "url(", "@import", "<script") if word in text]


def test_bars_are_as_long_as_their_values():
    tags = as_page(report(entry("a"), entry("b", scale=3))).tags
    widths = [float(attributes["width"].rstrip("%")) for tag, attributes in tags if tag == "rect"]
    memory, ttft, decode = widths[:4], widths[4:8], widths[8:]
    assert [width / memory[0] for width in memory] == pytest.approx([1, 2, 1, 4], rel=0.01)
    assert [width / ttft[0] for width in ttft] == pytest.approx([1, 15, 3, 45], rel=0.01)
    assert decode == ttft


@pytest.mark.parametrize("largest", [0, 0.0007, 0.3, 1, 5, 5.01, 49, 1e6])
def test_the_axis_holds_every_value_in_a_few_steps(largest):
    ticks = Plot("", "", [""], [("", [Spread(0, 0, largest)])]).ticks
    assert ticks[0] == 0 and ticks[-1] >= largest and 3 <= len(ticks) <= 6


def test_figures_have_three_digits():
    assert [figure(value) for value in (0, 0.01234, 12.34, 12345.6)] == ["0", "0.0123", "12.3", "12,346"]


def test_the_spreadsheet_has_a_row_of_bare_numbers_for_each_measurement():
    short, full, broken = as_rows(report(entry("ctx_len=512"), failed("ctx_len=9", 'One,\n"two"')))
    assert (short["prompt"], full["prompt_tokens"], full["ttft_s_max"]) == ("short", "480", "1920")
    assert (full["ctx_len"], full["state_bytes"], full["export_lang_status"]) == ("512", "1048576", "built")
    assert (broken["ok"], broken["error"], broken["ttft_s_max"]) == ("False", 'One,\n"two"', "")


@pytest.mark.parametrize("name", NAMES)
def test_a_spreadsheet_takes_names_as_text(name):
    content = report(entry(name))
    assert as_rows(content)[0]["build"] == ("'=1+1" if name == "=1+1" else name)
    assert spreadsheet.render(content).startswith("\ufeff") != name.isascii()


def test_a_note_names_its_builds_unless_all_have_it():
    notes = report(entry("a"), entry("b", model="other"), entry("c")).notes
    assert notes == ["Timed on a CPU.", "[a; c] About tiny.", "[b] About other."]


def test_sizes_that_are_shown_together_have_one_unit():
    assert format_sizes(0, 900, 120_000, 92 * 10**6) == ["0.0 MB", "<0.1 MB", "0.1 MB", "92.0 MB"]
    assert format_sizes(700 * 10**6, 3 * 2**29) == ["0.70 GB", "1.61 GB"]


def compared(name, kl, size, **fields):
    build = Build([], "tiny", validation=PASSED | {"kl": kl, "kl_error": kl / 10, "kl_tokens": 9})
    return ReportedBuild(
        name, {}, build, size=size * 10**6, speed=Speed(0.1, 9000 / size, 32, "a CPU"), **fields
    )


@pytest.mark.parametrize("name", NAMES)
def test_prompts_answers_and_labels_stay_text(name):
    def shown(text):
        entries = compared(text, 0.1, 90, answers=[text]), compared("other", 0.2, 99, answers=[f"!{text}"])
        return replace(report(*entries), prompts=[f"Why {text}"])

    tags = [{tag for tag, _ in as_page(shown(text)).tags} for text in (name, "plain")]
    assert tags[0] == tags[1]
    assert {f"Why {name}", f"!{name}"} <= set(as_page(shown(name)).texts)
    assert "Why" not in markdown.render(shown(name)) + spreadsheet.render(shown(name))


def test_points_lie_by_their_figures_and_no_label_covers_another():
    kls = {72: 0.3, 90: 0.09, 91: 0.27, 92: 0.088, 108: 0.05, 143: 0.005, 144: 0.004, 538: 0.0}
    entries = [compared(f"quantize.max_size={size}MB", kl, size) for size, kl in kls.items()]
    by_size, by_speed = scatters(report(*entries))
    for plot, direction in ((by_size, 1), (by_speed, -1)):
        places = [plot.across.at(point.across) for point in plot.points]
        assert places[::direction] == sorted(set(places))
        assert plot.up.at(0.3) < plot.up.at(0.005) < plot.line(plot.rules[0]).y == plot.up.start
        assert len(plot.labels) == len(kls) + 1
        assert not any(one.box.meets(other.box) for one, other in combinations(plot.labels.values(), 2))
