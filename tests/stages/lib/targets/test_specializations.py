import pytest

from stages.errors import InputError
from stages.lib.ir.interface import Interface
from stages.lib.ir.program_spec import Shapes
from stages.lib.models.facts import VisionFacts
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.specializations import specializations
from tests.support.parts import PARTS

VISION = VisionFacts(16, 2, 2, deepstack_layers=3, image_token_id=1, start_token_id=2, end_token_id=3)


def variants(part, shapes=None, image_sizes=None):
    interface = Interface((), (), None if image_sizes is None else VISION, 0, 0)
    return list(
        specializations(CompileOptions("ai100", PARTS[part], "fp16", None, shapes, image_sizes), interface)
    )


@pytest.mark.parametrize(
    ("part", "chunk", "lengths"),
    [("lang", 128, [128, 1]), ("lang", 1, [1]), ("prefill", 128, [128]), ("decode", 128, [1])],
)
def test_a_program_has_an_entry_for_each_job_that_it_does(part, chunk, lengths):
    expected = [{"batch_size": 2, "seq_len": length, "ctx_len": 4096} for length in lengths]
    assert variants(part, Shapes(2, chunk, 4096)) == expected


def test_continuous_batching_prefills_one_row_and_decodes_all():
    assert variants("lang", Shapes(1, 64, 4096, full_batch_size=4)) == [
        {"batch_size": 1, "seq_len": 64, "ctx_len": 4096, "full_batch_size": 4},
        {"batch_size": 4, "seq_len": 1, "ctx_len": 4096, "full_batch_size": 4},
    ]


def test_the_tower_has_an_entry_for_each_distinct_grid():
    default, square = variants("vision", image_sizes=((354, 536), (352, 544), (1024, 1024)))
    assert default == {
        "batch_size": 1,
        "time": 1,
        "grid_h": 22,
        "grid_w": 34,
        "grid_height": 748,
        "grid_width": 1536,
        "vision_size": 187,
        "num_feature_layers": 3,
    }
    assert square["vision_size"] == 1024


@pytest.mark.parametrize(("chunk", "ctx_len", "size"), [(128, 4096, 187), (256, 4096, 187), (8, 100, 99)])
def test_the_language_half_takes_the_largest_image_as_the_tower_gives_it(chunk, ctx_len, size):
    for symbols in variants("lang", Shapes(1, chunk, ctx_len), ((64, 64), (354, 536))):
        assert (
            symbols.items() >= {"vision_batch_size": 1, "vision_size": size, "num_feature_layers": 3}.items()
        )


@pytest.mark.parametrize(
    ("sizes", "message"), [((), "empty"), (((32, 64),), "2 tokens"), (((8192, 8192),), "4 to 16384")]
)
def test_image_sizes_out_of_range_are_refused(sizes, message):
    with pytest.raises(InputError, match=message):
        variants("vision", image_sizes=sizes)
