"""What a launch line resolves to."""
