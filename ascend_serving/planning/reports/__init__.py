"""Runs and plans as JSON, as text and as a page."""
