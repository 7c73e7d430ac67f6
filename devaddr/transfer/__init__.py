"""Moving tensors between places: where to convert, what to stage, and in which chunks."""
