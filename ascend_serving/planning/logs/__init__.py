"""What request logs show: the score of each tenant and period, and the change since before."""
