run: stages.evaluate.stage:run
tasks: stages.evaluate.tasks:tasks
settings: stages.evaluate.settings:EvaluateSettings
report: evaluation
on_request: true
inputs:
  data: {stage: evaluate_data, optional: true}
  harness: {stage: evaluate_harness, optional: true}
  agreement: {stage: evaluate_agreement, optional: true}
pinned: false  # Its inputs differ from one processor to another.
