"""Tensor operations and device selection."""
