# yaml-language-server: $schema=job.schema.json
# Teaches Qwen3.5 when to call a shop's tools, and how to report what they return.
# The rows turn its thinking off, so ask the result with enable_thinking=False too.
name: tools
model: Qwen/Qwen3.5-4B
data:
  train: calls.jsonl                # model-written; each line has messages and tools. A call's result is not trained
  holdout: 0.1
train:
  epochs: 5
  batch_size: 4
evaluation:
  scorers: [tool_call]              # the share of held-out requests that get the right call, or rightly none
limits:
  budget: $3
