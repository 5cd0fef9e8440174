"""Learning-rate schedules: pure functions of the step, and a PyTorch scheduler over them."""
