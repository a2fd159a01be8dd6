"""Workloads: reading and making them, and sending them as their clients would."""
