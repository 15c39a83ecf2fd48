"""Training data, augmentation and the training loop."""
