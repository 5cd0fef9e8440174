"""Readers for the files that users train on. They yield documents, chats or robot episodes, without PyTorch."""
