import json
import platform
from contextlib import chdir, redirect_stderr, redirect_stdout

import pytest

from stages.lib.targets.ai100.doctor import trying
from stages.lib.targets.ai100.doctor.samples import SAMPLES
from tests.stages.lib.targets.ai100.standin import compiler as standin


@pytest.fixture
def doctor(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        ran = cli("doctor", *words, "--json")
        assert json.loads((tmp_path / "pipeline-doctor.json").read_text())["checks"] == ran.json["checks"]
        return ran, {check["name"]: check for check in ran.json["checks"]}

    return run


@pytest.fixture
def first_rung_only(monkeypatch):
    monkeypatch.setattr(trying, "SAMPLES", SAMPLES[:1])


@pytest.fixture
def compiles_in_this_process(sdk, monkeypatch):
    """Starting Python for each sample would take longer than all the rest."""

    def run(command, log):
        with log.open("w") as stream, redirect_stdout(stream), redirect_stderr(stream), chdir(log.parent):
            try:
                return standin.main(sdk.root, "qaic-compile", *command[1:])
            except SystemExit as ending:
                return ending.code

    monkeypatch.setattr("stages.lib.targets.ai100.compiler.running.run_guarded", run)


def statuses(checks):
    return " ".join(check["status"] for check in checks.values())


def test_without_an_sdk_it_says_what_to_install_and_does_not_fail(doctor, tmp_path):
    ran, checks = doctor("hw=ai100", f"hw.sdk_root={tmp_path}")
    assert (ran.status, statuses(checks)) == (0, "warning warning skipped skipped skipped skipped")
    assert "Install the Cloud AI Apps SDK" in ran.stderr
    assert doctor("hw=ai100", f"hw.sdk_root={tmp_path}", "hw.sdk=required")[0].status == 1


def test_without_overrides_every_target_is_checked(doctor, monkeypatch):
    monkeypatch.setattr("stages.lib.targets.ai100.doctor.checks.sdk_root", lambda settings: "absent")
    assert doctor()[1]["SDK"]["target"] == "ai100"


def test_a_card_that_the_user_may_not_open_fails_with_the_group_to_join(doctor, sdk, first_rung_only):
    sdk.lock_cards()
    ran, checks = doctor("hw=ai100", f"hw.sdk_root={sdk.root}")
    assert (ran.status, statuses(checks)) == (1, "ok ok failed ok skipped ok")
    assert "usermod -aG qaic" in ran.stderr and "It was not run" in ran.stderr


@pytest.mark.usefixtures("compiles_in_this_process")
def test_a_card_of_the_other_chip_is_named_and_only_its_own_gets_bf16(doctor, sdk, monkeypatch):
    monkeypatch.setattr(trying, "SAMPLES", (SAMPLES[0], SAMPLES[-1]))
    sdk.plug_in(chip="ai200")
    ran, checks = doctor("hw=ai100", f"hw.sdk_root={sdk.root}")
    assert (ran.status, statuses(checks)) == (0, "ok ok ok ok warning ok")
    assert "give hw=ai200" in ran.stderr and "It was not run" in ran.stderr


def test_a_runtime_for_another_python_is_named(doctor, sdk):
    sdk.plug_in(cores=14)
    (sdk.root / "exec" / "qaic-compile").unlink()
    runtime = sdk.root / "dev" / "lib" / platform.machine() / "qaicrt.py"
    runtime.rename(runtime.with_name("qaicrt.cpython-38-x86_64-linux-gnu.so"))
    ran, checks = doctor("hw=ai100", f"hw.sdk_root={sdk.root}")
    assert (ran.status, checks["Python"]["status"]) == (1, "failed")
    assert "cpython-38" in checks["Python"]["remedy"] and "hw.num_cores=14" in checks["Cards"]["remedy"]


@pytest.mark.usefixtures("compiles_in_this_process")
def test_the_one_form_that_is_rejected_is_named_and_the_others_agree_on_the_card(doctor, sdk, monkeypatch):
    monkeypatch.setenv("QAIC_KEY", "not-for-sharing")
    sdk.plug_in(4, chip="ai200")  # Only this chip is given every sample.
    sdk.behave("reject CtxGatherBlockedKV")
    ran, checks = doctor("hw=ai200", f"hw.sdk_root={sdk.root}")
    assert [name for name, check in checks.items() if check["status"] != "ok"] == [
        "Form: attention in blocks"
    ]
    assert (
        ran.status == 1
        and "'Form: attention in blocks'. Avoid it with hw.attention_block_size=0" in ran.stderr
    )
    assert sum("the card agrees" in check["finding"] for check in checks.values()) == len(SAMPLES) - 1
    assert "is not supported. Licence ***" in checks["Form: attention in blocks"]["log"]
    assert "not-for-sharing" not in ran.stdout + ran.stderr


@pytest.mark.usefixtures("compiles_in_this_process")
def test_a_card_that_computes_wrongly_fails_the_first_rung_and_no_more_are_tried(doctor, sdk):
    sdk.plug_in()
    runtime = sdk.root / "dev" / "lib" / platform.machine() / "qaicrt.py"
    forgetful = "_encode, encode = encode, lambda port, x: _encode(port, x * ('retained' not in port))"
    runtime.write_text(f"{runtime.read_text()}\n{forgetful}\n")
    ran, checks = doctor("hw=ai100", f"hw.sdk_root={sdk.root}")
    assert (ran.status, statuses(checks)) == (1, "ok ok ok ok ok failed")
    assert "The card's results differ from the host's" in ran.stderr
