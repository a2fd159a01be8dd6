"""Ranks in lock-step: they price each step together, and so prefill in the same ones."""
