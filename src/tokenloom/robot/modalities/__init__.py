"""The kinds of input that a policy reads, one module each. `robot/processor.py` lays them out in a sequence."""
