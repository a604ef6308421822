"""`StepTimer`."""
