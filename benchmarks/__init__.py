"""Speed, measured. See docs/speed.md."""
