"""What is known of a run: its attempts, their rentals, its events and its costs. No I/O."""
