"""Batches written to a folder once, and read back with no server. See docs/recordings.md."""
