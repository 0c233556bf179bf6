"""Loading, resolving, validating and storing configs. Nothing here imports the runner."""
