"""One file a callback. None of them knows which engine runs."""
