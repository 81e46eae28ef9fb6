"""A run: its settings, its course and its folder."""
