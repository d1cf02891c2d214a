import ctypes
import sys

import pytest

from stages.lib.targets.gpu import discovery
from stages.lib.targets.gpu.options import ALLOW_SOFTWARE
from tests.pipeline.servers import missing, package
from tests.support.manual import ROOT, write_files


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """An importable folder with the files that docs/reference/targets.md tells its reader to write."""
    folder = write_files("targets.md", tmp_path_factory.mktemp("manual"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        sys.modules.pop("toy_target", None)
        yield folder
        sys.modules.pop("toy_target", None)


@pytest.fixture(scope="session")
def adapter():
    """Mesa's software adapter if .ci/run has installed it, and otherwise whatever this machine has."""
    package("onnxruntime_ep_webgpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ALLOW_SOFTWARE, "1")
        for driver in ROOT.glob(".tools/share/vulkan/icd.d/lvp_icd.*.json"):
            patch.setenv("VK_ICD_FILENAMES", str(driver))
            patch.setenv("LP_NUM_THREADS", "0")
            ctypes.CDLL(ROOT / ".tools/lib/libvulkan.so.1")  # Whoever asks for it by name now gets this one.
        discovery.adapters.cache_clear()
        if not discovery.adapters():
            missing("a Vulkan driver, such as mesa-lavapipe, which .ci/run installs into .tools")
        yield discovery.adapters()[0]


@pytest.fixture(scope="session")
def compiler():
    """Qualcomm's compiler for Hexagon, which the extra of that name installs."""
    package("onnxruntime_qnn")
