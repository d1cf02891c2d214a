from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from stages.errors import InputError
from stages.lib.targets.ai100.options import Settings, card, run_options, sdk_version
from stages.lib.targets.ai100.target import TARGET
from tests.stages.lib.targets.ai100.toy import settings
from tests.support.parts import PARTS


@pytest.fixture
def hardware():
    return lambda part="lang", **hw: TARGET.hardware(settings(**hw), PARTS[part])


def test_the_preset_lists_every_setting_at_its_default():
    preset = Path(__file__).parents[5] / "conf" / "hw" / "ai100.yaml"
    assert yaml.safe_load(preset.read_text()) == asdict(Settings())


def test_a_program_follows_the_shared_settings_unless_it_has_its_own(hardware):
    hw = {"mos": 1, "num_devices": 4, "mxint8_kv_cache": True, "vision": {"num_devices": 1, "mos": None}}
    vision, decode = hardware("vision", **hw), hardware("decode", **hw)
    assert (vision.mos, vision.num_devices, vision.mxint8_kv_cache) == (1, 1, False)
    assert (decode.mos, decode.num_devices, decode.mxint8_kv_cache) == (1, 4, True)


def test_depth_first_is_on_except_for_prefill_and_where_it_would_cancel_a_flag(hardware):
    assert [hardware(part).depth_first for part in ("lang", "prefill", "decode")] == [True, False, True]
    assert not hardware(extra_flags=["-ols=2"]).depth_first
    assert hardware("prefill", depth_first=True).depth_first


def test_device_ids_are_chosen_at_run_time_and_not_compiled_in(hardware):
    hw = {"device_ids": [2], "decode": {"device_ids": [3]}}
    assert hardware("decode", **hw) == hardware("decode")
    assert [run_options(settings(**hw)).devices(part) for part in ("prefill", "decode")] == [(2,), (3,)]


@pytest.mark.parametrize(
    ("hw", "message"),
    [
        ({"num_cores": 16, "cores_per_device": 14}, "hw.num_cores is 16. Give 1 to 14"),
        ({"num_devices": 17}, "hw.num_devices is 17"),
        ({"num_devices": 34, "partitions": 2}, "hw.num_devices is 34. Give 1 to 32"),
        ({"partitions": 0}, "hw.partitions is 0"),
        ({"num_devices": 4, "partitions": 3}, "give a multiple, or auto"),
        ({"partition_file": "/no/file"}, "Give a file"),
        ({"num_cores": 4, "mos": 8}, "hw.mos is 8. Give 1 to 4"),
        ({"device_ids": [0, 0]}, "different QIDs"),
        ({"device_memory_gib": 0}, "above 0"),
        ({"decode": {"mos": 1}}, "mode=disaggregated"),
        ({"extra_flags": ["-ols 2"]}, "one item"),
        ({"extra_flags": ["--aic-num-cores=2"]}, "Use hw.num_cores"),
        ({"experts": "sparse"}, "hw.experts is 'sparse'. Give auto, gathered"),
        ({"sdk": "yes"}, "auto or required"),
        ({"sdk": "required", "sdk_root": "/no/sdk"}, "no executable qaic-compile or qaic-exec"),
    ],
)
def test_bad_settings_are_named(hardware, hw, message):
    with pytest.raises(InputError, match=message):
        hardware(**hw), run_options(settings(**hw)), sdk_version(settings(**hw))


def test_an_sdk_that_states_no_version_must_be_given_one(sdk):
    (sdk.root / "versions" / "apps.xml").write_text("<")
    with pytest.raises(InputError, match=r"hw\.sdk_version="):
        sdk_version(settings(sdk_root=str(sdk.root)))
    assert sdk_version(settings(sdk_root=str(sdk.root), sdk_version="1.21")) == "1.21"


def test_the_card_is_named_only_where_it_can_run_the_programs(sdk, hardware):
    here = settings(sdk_root=str(sdk.root))
    assert card(here, [hardware()]) is None
    sdk.plug_in(2)
    assert card(here, [hardware()]) == "Cloud AI 100 with 16+16 cores, driver 1.22.2.0"
    assert card(here, [hardware(), hardware(num_devices=4)]) is None
