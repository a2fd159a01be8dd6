"""A server's health, its reloads and its end."""
