"""The arithmetic of a validated job. Nothing here imports gRPC's runtime or torch."""
