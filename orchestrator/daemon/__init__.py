"""The controller's process, which wires control and the workflows together."""
