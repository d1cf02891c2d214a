"""`choose` on the targets that need an adapter or a compiler. Their emulators tell no speed."""

import pytest

TINY = "model=llama", "model.layers=1", "ctx_len=64", "prefill_seq_len=8", "quantize.tokens=256"
NEEDS = {"gpu": "adapter", "hexagon": "compiler"}


@pytest.mark.parametrize(
    "target",
    [pytest.param("gpu", marks=pytest.mark.slow), pytest.param("hexagon", marks=pytest.mark.exhaustive)],
)
def test_the_best_within_a_size_is_built_and_validated(cli, request, target):
    request.getfixturevalue(NEEDS[target])
    found = cli("choose", *TINY, f"hw={target}", "choose.max_size=240kB", "--json").json
    assert found["ok"], found["error"]
    assert (found["winner"]["name"], len(found["builds"])) == ("calibrated 240kB", 2)
    assert found["winner"]["size"] <= 240_000 and found["builds"][-1]["validation"]["ok"]
    is_emulated = any(word in found["winner"]["loss"]["runner"] for word in ("software", "emulator"))
    assert (found["winner"]["speed"] is None) == is_emulated
