run: stages.export.stage:run
tasks: pipeline.graph.tasks:export
inputs:
  graph: {stage: transform}
  model: {stage: load, files: [index.json]}
checkpoint: weights
folder:
  lang: "{architecture}/{family}DecoderWrapper"
  vision: "{architecture}/{family}EncoderWrapper"
imports: ["stages.targets.{target}.dialect", "stages.targets.{target}.options"]
tools: [onnx, onnx-ir, numpy, ml-dtypes]
