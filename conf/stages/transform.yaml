run: stages.transform.stage:run
tasks: stages.transform.tasks:tasks
inputs:
  model: {stage: load, files: [config.json]}
imports: [stages.lib.models.families.*]
tools: [transformers, torch, onnx, onnx-ir, numpy]
