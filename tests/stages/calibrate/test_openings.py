import torch

from stages.calibrate.openings import openings
from stages.lib.runtime.text.codec import TextCodec


def test_a_quarter_of_the_passages_open_in_other_languages(build):
    loaded = next(step.path for step in build("model=llama", "until=load").stages if step.stage == "load")
    (codec := TextCodec(loaded)).load()
    passages = openings(codec, codec.facts.size, 8, 128, torch.Generator().manual_seed(0))
    texts = [codec.decode(passage[passage >= 0].tolist()) for passage in passages]
    assert "Según los vecinos" in texts[3] and "Nach Angaben" in texts[7]
    assert (passages[:, 64:] == -1).all()
