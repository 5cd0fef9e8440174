"""What the writers of token stores share: going on after an interruption, and using all cores."""
