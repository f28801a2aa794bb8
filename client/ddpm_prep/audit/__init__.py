"""The client's side of an audit: saved steps, live models, and the report on either."""
