"""`ExactResume`."""
