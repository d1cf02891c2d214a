run: stages.compile.attach:run
tasks: stages.compile.tasks:attach_prepare_tasks
step_of: attach
inputs:
  export: {stage: export}
  prepared: {stage: compile_prepare}
  adapters: {stage: adapter, all_parts: true}
inside: export
folder: prepared
extends: [prepared]
on_request: true
tools: [numpy]
