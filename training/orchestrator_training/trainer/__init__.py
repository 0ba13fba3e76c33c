"""The trainer: TRL and PEFT, driven by the agent's spec of an attempt."""
