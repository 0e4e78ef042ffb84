"""Render stored results as tables and figures. This package never imports torch."""
