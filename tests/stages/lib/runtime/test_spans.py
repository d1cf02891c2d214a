import numpy as np
import pytest
import torch

from stages.errors import InputError
from stages.lib.models.config import instantiate, parse_config
from stages.lib.models.miniatures.shrink import miniature_config
from stages.lib.runtime.spans import image_span

GRIDS = [(4, 10), (6, 2)]


def prompt(vision):
    images = [[vision.start_token_id, *[vision.image_token_id] * vision.tokens(grid)] for grid in GRIDS]
    return [1, 2, *images[0], vision.end_token_id, 3, *images[1], vision.end_token_id, 4]


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_positions_are_those_of_transformers(facts, family):
    ids = torch.tensor([prompt(facts.vision)])
    expected, _ = instantiate(parse_config(miniature_config(family))).model.get_rope_index(
        ids,
        mm_token_type_ids=(ids == facts.vision.image_token_id).int(),
        image_grid_thw=torch.tensor([(1, *grid) for grid in GRIDS]),
    )
    np.testing.assert_array_equal(
        image_span(ids[0].numpy(), GRIDS, {}, facts.vision).images.rope, expected[:, 0]
    )


def test_a_prefix_has_the_positions_that_it_has_in_the_whole(facts):
    ids = prompt(facts.vision)
    whole = image_span(ids, GRIDS, {}, facts.vision).images.rope
    for length in range(ids.index(facts.vision.image_token_id) + 1, len(ids)):
        np.testing.assert_array_equal(
            image_span(ids[:length], GRIDS, {}, facts.vision).images.rope, whole[:, :length]
        )


@pytest.mark.parametrize(
    ("grids", "message"), [(GRIDS[:1], "no image is left"), ([(4, 12)], "12 image tokens")]
)
def test_placeholders_that_do_not_fit_the_images_are_refused(facts, grids, message):
    with pytest.raises(InputError, match=message):
        image_span(prompt(facts.vision), grids, {}, facts.vision)
