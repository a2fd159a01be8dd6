"""Ready launch files."""
