from functools import cache

import pytest

from tests.support.reply_formats import FAMILIES, write_codec


@pytest.fixture(scope="session")
def codec(tmp_path_factory):
    """`codec("qwen")` has that family's template. Its markers are special tokens, unless `plain`."""

    @cache
    def of(name, plain=False):
        family = FAMILIES[name]
        return write_codec(tmp_path_factory.mktemp("codec"), family.template, () if plain else family.markers)

    return of
