"""Plumbing that several layers share."""
