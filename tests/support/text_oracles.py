"""What a program gives, and what sentence-transformers or transformers gives, for the same texts."""

import numpy as np
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.text_models import QUERY, TEXTS


def theirs(use, model, texts=TEXTS):
    if use == "embed":
        return SentenceTransformer(str(model), device="cpu").encode(list(texts))
    if use == "rerank":
        return CrossEncoder(str(model), device="cpu").predict([(QUERY, text) for text in texts])
    classifier = transformers.pipeline("text-classification", str(model), device="cpu")
    names = classifier.model.config.id2label.values()
    found = [
        {each["label"]: each["score"] for each in row}
        for row in classifier(list(texts), top_k=None, truncation=True)
    ]
    return np.array([[row[name] for name in names] for row in found])


def ours(use, program, texts=TEXTS):
    if use == "embed":
        return program.embed(texts).vectors
    return program.rerank(QUERY, texts).scores if use == "rerank" else program.classify(texts).scores
