"""Metrics, and the ways they are shown."""
