"""The limits that no single engine can keep."""
