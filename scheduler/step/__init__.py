"""How large one step may be, and which chunks of which prompts fill it."""
