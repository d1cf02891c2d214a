run: stages.compile.stage:run
tasks: stages.compile.tasks:tasks
inputs:
  model: {stage: load}
  export: {stage: export}
  prepared: {stage: compile_prepare, all_parts: true}
  binaries: {stage: compile_vendor, all_parts: true}
inside: export
folder: qpc
extends: [prepared, binaries]
needs: [model, prepared, binaries]
standalone_with: qpc/programqpc.bin
