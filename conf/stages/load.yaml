# docs/reference/interfaces.md explains the fields of these files.
run: stages.load.stage:run
describe: stages.load.stage:describe
tasks: stages.load.tasks:tasks
checkpoint: all
imports: [stages.lib.models.families.*]
tools: [transformers, torch, tokenizers, sentencepiece, tiktoken, gguf]
