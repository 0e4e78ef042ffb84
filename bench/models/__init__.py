"""Build networks and load source models."""
