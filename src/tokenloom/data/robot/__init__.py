"""The token store of robot demonstrations, and its data set."""
