# This links a second program as compile does, so the base's own, and all that reads it, stays cached.
run: stages.compile.stage:run
tasks: stages.compile.tasks:attach_tasks
completes: compile
inputs:
  model: {stage: load}
  export: {stage: export}
  prepared: {stage: attach_prepare, all_parts: true}
  binaries: {stage: compile_vendor, all_parts: true}
  companions: {stage: compile, of_companions: true}
inside: export
folder: qpc
extends: [prepared, binaries]
needs: [model, prepared, binaries, companions]
standalone_with: qpc/programqpc.bin
on_request: true
