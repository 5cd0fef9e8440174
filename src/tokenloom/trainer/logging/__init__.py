"""Where metrics go: the console, experiment trackers, and the log of launches."""
