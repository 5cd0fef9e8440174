"""The checks behind `robot.diagnose`. Each compares an action space with a sample of episodes, and corrects it."""
