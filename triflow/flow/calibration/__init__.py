"""What is set from the data without gradients, before and after training."""
