"""What needs someone's attention, with its cause and the command that mends it."""
