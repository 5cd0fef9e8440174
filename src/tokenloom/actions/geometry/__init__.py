"""The geometry of actions: physical units, rotations, integration of deltas, and the quantization grid."""
