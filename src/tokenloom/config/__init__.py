"""The settings of a run: as the user gives them, and as they are resolved."""
