"""What runs as a container's first process. `scripts/entrypoint` starts it."""
