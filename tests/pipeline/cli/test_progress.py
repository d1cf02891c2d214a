import io

from pipeline.cli import progress
from tests.pipeline.server.running import wait_until


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_only_a_task_that_lasts_gets_a_bar_which_counts_what_came_before_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    live = progress.LiveProgress(terminal := Terminal())
    monkeypatch.setattr(progress, "BARS_AFTER_S", 3600)
    with live.task("quick", 7, "items") as advance:
        advance(7)
    assert terminal.getvalue() == ""

    with live.task("outer", 7, "items") as advance:
        advance(3)
        monkeypatch.setattr(progress, "BARS_AFTER_S", 0)
        with live.task("inner"):
            wait_until(lambda: "Inner" in terminal.getvalue())
    assert "Outer" in terminal.getvalue() and "3 of 7" in terminal.getvalue()
