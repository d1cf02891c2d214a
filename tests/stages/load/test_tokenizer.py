import json

import pytest
from tokenizers import Tokenizer, models

from stages.load.tokenizer import quick_to_load


@pytest.mark.parametrize(("first", "is_rewritten"), [("é", True), ("a ", False), ("#version", False)])
def test_the_stored_tokenizer_is_the_same_one(first, is_rewritten):
    original = Tokenizer(models.BPE({first: 0, "b": 1, first + "b": 2}, [(first, "b")])).to_str()
    stored = quick_to_load(original)
    assert isinstance(json.loads(stored)["model"]["merges"][0], str) == is_rewritten
    assert Tokenizer.from_str(stored).to_str() == original
