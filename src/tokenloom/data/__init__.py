"""From files to batches: the token stores, their data sets, the data order and the loader."""
