"""The scheduling policy: plain Python on plain data, in seconds and tokens."""
