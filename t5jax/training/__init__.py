"""Training: the loss, optimizers, schedules, the jitted train step and the training loop."""
