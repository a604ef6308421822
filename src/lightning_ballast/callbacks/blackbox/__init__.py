"""`BlackBox` and `replay`: run a bad step again, to find where it went wrong."""
