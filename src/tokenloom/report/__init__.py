"""One self-contained HTML page about runs. It needs no PyTorch, no script and no network."""
