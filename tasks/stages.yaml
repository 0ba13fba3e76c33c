# yaml-language-server: $schema=job.schema.json
# Teaches a small model to route tickets, and then to prefer short replies. It is sized to train on a laptop's CPU.
name: support
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: tickets.jsonl              # model-written examples
lora:
  rank: 8
train:
  batch_size: 4
limits:
  budget: $1                        # for both stages together
stages:
  - name: sft
    train: {steps: 20, learning_rate: 2e-3}
  - name: dpo
    data: {train: replies.jsonl, holdout: 0.2}
    train: {steps: 16, learning_rate: 3e-4}
    evaluation: {regression: tickets.jsonl, max_rows: 16}
    gate: {metrics: [regression_loss], tolerance: 10%}    # it must not unlearn the routing
