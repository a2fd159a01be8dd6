"""Who prefills next, who yields a seat, and who is shed from a full queue."""
