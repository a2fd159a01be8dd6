"""Whether a request may queue, and whether it may start."""
