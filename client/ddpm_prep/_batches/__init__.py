"""From a BatchRequest to a Batch: cut it into pieces, download those, and finish the result."""
