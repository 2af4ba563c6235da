"""Where a stage's calls run: on threads, an event loop, or worker processes."""
