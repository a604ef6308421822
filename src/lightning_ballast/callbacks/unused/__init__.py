"""`UnusedParameters`."""
