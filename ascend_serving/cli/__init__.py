"""The `ascend-serving` command."""
