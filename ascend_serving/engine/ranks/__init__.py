"""What data-parallel ranks in lock-step tell each other."""
