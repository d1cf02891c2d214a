"""The texts that the retrieval suite times. They are cut from the reference manual that ships with Python."""

import random
import re
from pydoc_data.topics import topics

QUERIES, DOCUMENTS = 100, 20
_MEDIAN_WORDS, _SPREAD, _MOST_WORDS = 28, 0.8, 180


def searches() -> list[dict]:
    """Return queries, each with passages that follow on from each other, and so are about the same things.

    A query has every other word of a stretch of them. Their lengths have a long tail, as real ones do.
    """
    words = re.findall(r"[A-Za-z][\w'-]*[.,:;]?", " ".join(topics[name] for name in sorted(topics)))
    generator, found = random.Random(0), []
    for _ in range(QUERIES):
        start = end = generator.randrange(len(words) - DOCUMENTS * _MOST_WORDS)
        documents = []
        for _ in range(DOCUMENTS):
            length = min(1 + int(_MEDIAN_WORDS * generator.lognormvariate(0, _SPREAD)), _MOST_WORDS)
            documents.append(" ".join(words[end : (end := end + length)]))
        asked = generator.randrange(start, end - 16)
        found.append({"query": " ".join(words[asked : asked + 16 : 2]), "documents": documents})
    return found
