"""Robot data sets, as their tools save them, to episodes."""
