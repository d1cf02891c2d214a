run: stages.export.stage:run
tasks: stages.export.tasks:tasks
inputs:
  graph: {stage: transform}
  model: {stage: load, files: [index.json]}
  overrides: {stage: calibrate, optional: true, files: [overrides.json, overrides.data]}
checkpoint: weights
folder: "{architecture}/{family}{wrapper}"
tools: [onnx, onnx-ir, numpy, ml-dtypes, gguf]
