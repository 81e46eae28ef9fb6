"""What to ask of each site, and how to combine the replies. Strategies do no I/O."""
