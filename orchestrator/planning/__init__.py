"""What can be known of a job before anything is rented: its checks, its memory and where it is cheapest."""
