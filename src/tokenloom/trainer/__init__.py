"""The one training loop, which knows no task and no model family, and what sets it up."""
