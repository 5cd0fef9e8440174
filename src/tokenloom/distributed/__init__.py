"""Data-parallel training with ZeRO-1, whose result does not depend on the number of workers."""
