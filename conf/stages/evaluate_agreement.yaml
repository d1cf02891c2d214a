run: stages.evaluate.agreement:run_program
tasks: stages.evaluate.tasks:agreement_tasks
step_of: evaluate
inputs:
  model: {stage: load, files: [model.json, tokenizer/]}
  programs: {stage: compile, all_parts: true}
  expected: {stage: evaluate_expected}
reproducible: false
tools: [numpy]
