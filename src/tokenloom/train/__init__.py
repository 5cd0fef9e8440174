"""Training: settings, preparing a run, starting workers, and the one loop."""
