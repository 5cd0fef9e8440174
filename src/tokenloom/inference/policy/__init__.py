"""Acting: constrained decoding of action chunks, the closed-loop policy, and rollouts."""
