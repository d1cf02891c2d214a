"""What the load stage is asked to do for a request, and roughly what that costs."""

from stages.lib.request import Request
from stages.lib.uses import find_use, use_names
from stages.load.options import AdapterOptions, LoadOptions
from stages.tasks import Code, Task


def tasks(request: Request) -> list[Task]:
    model = request.config.model
    options = LoadOptions(model.layers, model.vision, model.split_images, model.use)
    code = Code()
    for name in [model.use] if model.use else use_names():
        code |= find_use(name).code_of("load")
    return [Task(options, code=code)]


def adapter_tasks(request: Request) -> list[Task]:
    model, dtype = request.config.model, "float16" if request.precision.rounds else "float32"
    tasks = []
    for name in request.adapters:
        graph, is_shared = request.stateful_parts[0].graph.name, model.adapter_named(name).base_tokenizer
        tasks.append(Task(AdapterOptions(name, graph, dtype, model.layers, is_shared), name))
    return tasks
