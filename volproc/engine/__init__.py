"""Runs stages over blocks: scheduling, completion records, leases and progress."""
