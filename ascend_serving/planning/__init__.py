"""`plan`: the rate that a replica holds for ever, under our scheduler and under vLLM's."""
