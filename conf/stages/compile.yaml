run: stages.compile.stage:run
tasks: stages.compile.tasks:tasks
inputs:
  model: {stage: load}
  export: {stage: export}
  prepared: {stage: compile_prepare, all_parts: true}
  binaries: {stage: compile_vendor, all_parts: true}
  companions: {stage: compile, of_companions: true}
inside: export
folder: qpc
extends: [prepared, binaries]
needs: [model, prepared, binaries, companions]
standalone_with: qpc/programqpc.bin
