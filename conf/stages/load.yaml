# The keys of these files are explained in pipeline/graph/declaration.py.
run: stages.load.stage:run
describe: stages.load.stage:describe
tasks: stages.load.tasks:tasks
checkpoint: all
imports: [stages.lib.models.families.*]
tools: [transformers, torch]
