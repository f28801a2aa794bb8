"""Checks a step that other code computed against the protocol, and names its mistakes."""
