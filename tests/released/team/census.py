import json
from collections import Counter
from dataclasses import dataclass

from pipeline.graph.tasks import Task


@dataclass(frozen=True)
class Options:
    top: int


def tasks(request):
    return [Task(Options(top=5), part="lang")]


def run(out, options, progress, *, export):
    import onnx  # Here, so that a cache hit does not pay for it.

    model = onnx.load(export / "model.onnx", load_external_data=False)
    counts = Counter(node.op_type for body in (model.graph, *model.functions) for node in body.node)
    (out / "census.json").write_text(json.dumps(dict(counts.most_common(options.top))))
