"""The token store of plain text, and its data set."""
