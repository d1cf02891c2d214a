run: stages.validate.stage:run
tasks: pipeline.graph.tasks:validate
inputs:
  model: {stage: load, files: [model.json]}
  reference: {stage: reference}
  programs: {stage: compile, all_parts: true, otherwise: [decode, lang]}
inside: programs
folder: validation
reproducible: false
imports: ["stages.targets.{target}.session", "stages.targets.{target}.options"]
tools: [onnxruntime, onnx, onnx-ir, numpy]
