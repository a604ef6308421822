"""This folder goes on `PYTHONPATH`, where Python finds its `sitecustomize`."""
