"""Errors, console output, files, user modules and wrappers of private torch functions."""
