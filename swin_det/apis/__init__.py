"""The Python API: train, test, predict and export. Import each from its own module."""
