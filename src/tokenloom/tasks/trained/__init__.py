"""Loading, evaluating and summarizing a trained model. Each asks the task that the model was trained for."""
