import shutil

from tests.pipeline.toy import STAGES, artifacts, write_checkpoint
from tests.support.checkpoints import write_config
from tests.support.real_sizes import REAL_SIZES


def steps(ran, member=0):
    return {step["stage"]: step for step in ran.json["builds"][member]["stages"]}


def test_a_plan_writes_no_artifact_and_foretells_the_keys_up_to_a_miss(toy, toy_cli):
    planned = steps(toy_cli("plan", "--json"))
    assert artifacts(toy.cache) == {}
    missing = {name: step["key"] for name, step in planned.items() if step["status"] == "miss"}
    built = toy.build()
    assert missing == {name: built.step(name).key for name in ("load", "transform")}
    assert {planned[name]["status"] for name in STAGES - missing.keys()} == {"unknown"}


def test_a_plan_says_what_hits_and_why_the_rest_misses(toy, toy_cli):
    toy.build("ctx_len=2048")
    planned = steps(toy_cli("plan", "--json"))
    assert {name: (step["status"], step["reason"]) for name, step in planned.items() if step["reason"]} == {
        "compile": ("miss", "ctx_len 2048 -> 4096"),
        "validate": ("unknown", "follows a miss, and may be reused"),
    }
    assert "ctx_len 2048 -> 4096" in toy_cli("plan").stdout
    assert len(toy.runs()) == len(STAGES)
    assert toy.build().step("validate").reason == "new compile"


def test_a_sweep_counts_shared_work_once(toy, toy_cli):
    ran = toy_cli("plan", "-m", "ctx_len=512,1024", "--json")
    assert [steps(ran, member)["export"]["disk_bytes"] for member in (0, 1)] == [4000, 0]
    assert [build["device_state_bytes"] for build in ran.json["builds"]] == [512 * 32, 1024 * 32]


def test_a_config_alone_can_be_planned_but_not_built(toy, toy_cli):
    toy.weights.unlink()
    write_checkpoint(toy.checkpoint, None, parameters=10**15)
    ran = toy_cli("plan", "--json")
    known = {name for name, step in steps(ran).items() if step["key"]}
    assert (ran.status, known, steps(ran)["export"]["status"]) == (0, {"load", "transform"}, "unknown")
    assert "on the disk" in ran.json["warnings"][0]
    assert "has a config but no weights" in toy_cli().stderr


def test_a_plan_sees_the_remote_and_fetches_nothing_into_the_cache(toy, toy_cli):
    remote = f"cache.remote={toy.folder / 'remote'}"
    toy.build(remote)
    shutil.rmtree(toy.cache)
    assert {step["status"] for step in steps(toy_cli("plan", remote, "--json")).values()} == {"remote"}
    assert artifacts(toy.cache) == {}


def test_a_real_config_gets_figures_and_the_devices_that_it_needs(cli, tmp_path):
    write_config(tmp_path, REAL_SIZES["Qwen3.5-35B-A3B"])
    ran = cli("plan", f"model={tmp_path}", "hw=ai100", "--json")
    (plan,) = ran.json["builds"]
    assert 68e9 < plan["device_weights_bytes"] < 72e9
    assert (ran.status, "hw.num_devices=4" in plan["error"]) == (2, True)
    assert cli("plan", f"model={tmp_path}", "hw=ai100", "hw.num_devices=4").status == 0


def test_a_plan_says_how_many_tokens_fit(toy_cli):
    ran = toy_cli("plan", "-m", "ctx_len=512", "full_batch_size=4", "hw.state_memory=1GB,32000,1kB", "--json")
    assert [build["token_capacity"] for build in ran.json["builds"]] == [4 * 512, 1000, 0]
    assert "Not even one whole request fits" in toy_cli("plan", "hw.state_memory=1kB").stdout
