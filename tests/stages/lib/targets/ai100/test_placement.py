import pytest

from stages.errors import InputError
from stages.lib.targets.ai100.device.placement import Placement
from stages.lib.targets.ai100.device.sdk import parse_devices

READY = parse_devices(
    """LRT QC_IMAGE_VERSION: LRT.AIC.1.22
QID 0
\tStatus:Ready
\tNsp Total:16
QID 1
\tStatus:Error
\tNsp Total:16
QID 2
\tStatus:Ready
\tNsp Total:14
QID 3
\tStatus:Ready
\tFW IMAGE_VARIANT:AIC200.LA
\tNsp Total:32
QID 10
\tStatus:Ready
\tNsp Total:16
"""
)


@pytest.mark.parametrize(
    ("placement", "named", "taken", "chosen"),
    [
        (Placement(1, 16), (), (), (0,)),
        (Placement(1, 16), (), {0}, (10,)),
        (Placement(1, 16), (0,), {0}, (0,)),
        (Placement(2, 16), (), (), (0, 10)),
        (Placement(3, 14), (), (), (0, 2, 10)),
        (Placement(3, 16), (), (), ()),
        (Placement(1, 4, chip="ai200"), (), (), (3,)),
    ],
)
def test_a_program_goes_to_ready_devices_with_enough_cores(placement, named, taken, chosen):
    assert placement.choose(READY, named, taken) == chosen


@pytest.mark.parametrize("named", [(0,), (0, 1), (0, 2), (0, 7)])
def test_named_devices_that_will_not_do_are_refused(named):
    with pytest.raises(InputError, match=r"2 devices of 16 cores.*\[0, 10\]"):
        Placement(2, 16).choose(READY, named, ())


def test_a_device_that_another_process_is_using_comes_last():
    blocks = (
        f"QID {n}\n Status:Ready\n Nsp Total:16\n Nsp Free:{free}\n" for n, free in enumerate([0, 0, 16])
    )
    assert Placement(3, 16).choose(parse_devices("".join(blocks)), (), taken=[1]) == (2, 1, 0)
