"""`Protection`, which brings the callbacks that keep a job alive."""
