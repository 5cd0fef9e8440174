"""The token store of chats and preference pairs, and its data set."""
