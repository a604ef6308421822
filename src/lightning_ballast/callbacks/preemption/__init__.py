"""Stops a run in good order when it is told to, or when its time is running out."""
