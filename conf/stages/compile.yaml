run: stages.compile.stage:run
tasks: pipeline.graph.tasks:compile
inputs:
  export: {stage: export, otherwise: [lang]}
inside: export
folder: qpc
standalone_with: qpc/programqpc.bin
imports: ["stages.targets.{target}.compiler", "stages.targets.{target}.options"]
tools: [onnx, onnx-ir, numpy]
