"""How long one step should be, and which chunks of which prompts fill it.

Everything is priced in one unit: expected missed targets. Waiting prompts bid, running answers
charge, and the step is the one whose bids exceed its charges by most.
"""
