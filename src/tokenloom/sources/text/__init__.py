"""Readers for text data: documents for pretraining, and chats for SFT and DPO."""
