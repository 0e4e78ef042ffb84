"""Expand a sweep configuration into cells."""
