"""The Client, and how its arguments become requests."""
