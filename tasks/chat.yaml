# yaml-language-server: $schema=job.schema.json
# Teaches Gemma 4 to ask one question before it gives advice. Its towers for pictures and sound stay as they are.
name: chat
model: google/gemma-4-E4B-it
data:
  train: conversations.jsonl        # model-written; each line has messages, and the assistant's turns are trained
  holdout: 0.1
train:
  epochs: 5
  batch_size: 4
limits:
  budget: $3
