"""What a launch line means: its keys, their old spellings and the launch rules."""
