"""An Ignite trainer for each method."""
