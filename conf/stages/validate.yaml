run: stages.validate.stage:run
tasks: stages.validate.tasks:tasks
inputs:
  model: {stage: load, files: [model.json]}
  reference: {stage: reference}
  programs: {stage: compile, all_parts: true, otherwise: [decode, lang]}
inside: programs
folder: validation
reproducible: false
imports: ["stages.lib.targets.{target}.session", "stages.lib.targets.{target}.options"]
tools: [onnxruntime, onnx, onnx-ir, numpy]
