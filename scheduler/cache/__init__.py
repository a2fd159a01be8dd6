"""Which cached prefixes are worth keeping."""
