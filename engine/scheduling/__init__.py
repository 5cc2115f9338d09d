"""Who runs in each step, and what the cache keeps for them. Start at scheduler.py."""
