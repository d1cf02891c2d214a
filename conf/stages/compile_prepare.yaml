run: stages.compile.prepare:run
tasks: stages.compile.tasks:prepare_tasks
step_of: compile
inputs:
  export: {stage: export, otherwise: [lang]}
inside: export
folder: prepared
