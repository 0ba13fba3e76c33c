# yaml-language-server: $schema=job.schema.json
# Teaches gpt-oss to think briefly before a short answer. grpo-gsm8k teaches reasoning by rewards instead.
name: reasoning
model: openai/gpt-oss-20b           # stored in 4 bits and trained in 16, so it needs a large GPU
data:
  train: problems.jsonl             # model-written; each line has prompt, reasoning and completion
  holdout: 0.1
train:
  epochs: 5
  batch_size: 4
limits:
  budget: $5
