"""CPU implementations of the ops."""
