"""From documents to batches: the token store, examples, and the plan of their order."""
