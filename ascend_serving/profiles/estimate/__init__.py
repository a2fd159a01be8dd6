"""Estimate a step-cost profile from a model's config and a card's data sheet."""
