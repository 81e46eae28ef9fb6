"""The round loop, sites, strategies and transports."""
