run: stages.compile.vendor:run
tasks: stages.compile.tasks:vendor_tasks
step_of: compile
inputs:  # Each task names the files of these that the compiler reads.
  export: {stage: export}
  prepared: {stage: compile_prepare}
folder: _stages/binary
counts_source: false  # An upgrade of ours must not repeat a call that takes hours.
reproducible: false
pinned: true
private: false  # Its `files` are the compiler's own settings.
