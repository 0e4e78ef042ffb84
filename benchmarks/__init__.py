"""The speed benchmark: `python -m benchmarks`. See docs/speed.md."""
