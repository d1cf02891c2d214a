run: stages.compile.stage:run
tasks: stages.compile.tasks:tasks
inputs:
  export: {stage: export, otherwise: [lang]}
inside: export
folder: qpc
standalone_with: qpc/programqpc.bin
imports: ["stages.lib.targets.{target}.prepare", "stages.lib.targets.{target}.compiler", "stages.lib.targets.{target}.options"]
tools: [onnx, onnx-ir, numpy]
