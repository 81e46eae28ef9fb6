"""Simulated scans, for the demos and the tests."""
