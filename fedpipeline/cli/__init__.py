"""The `fedpipeline` command."""
