# The keys of these files are explained in pipeline/graph/declaration.py.
run: stages.load.stage:run
describe: stages.load.stage:describe
tasks: pipeline.graph.tasks:load
checkpoint: all
imports: [stages.families.*]
tools: [transformers, torch]
