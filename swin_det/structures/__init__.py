"""Boxes, instances and run-length masks."""
