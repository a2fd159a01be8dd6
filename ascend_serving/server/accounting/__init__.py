"""What is kept of a call once it has ended, and the metrics."""
