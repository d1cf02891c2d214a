run: census:run
tasks: census:tasks
inputs:
  export: {stage: export}
inside: export
folder: census
tools: [onnx]
