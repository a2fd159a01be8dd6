"""Ranks in lock-step: one bank of slack, and prefill in the same steps."""
