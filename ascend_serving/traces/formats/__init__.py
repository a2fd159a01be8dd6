"""The files that a trace may come in."""
