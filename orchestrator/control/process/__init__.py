"""What carries the decisions out: threads, polling, the socket and the service."""
