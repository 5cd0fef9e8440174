"""Text files and tables to documents and chats."""
