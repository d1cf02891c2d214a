run: stages.transform.stage:run
tasks: pipeline.graph.tasks:transform
inputs:
  model: {stage: load, files: [config.json]}
imports: [stages.families.*]
tools: [transformers, torch, onnx, onnx-ir, numpy]
