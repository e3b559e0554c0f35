"""The speed of training on one worker."""
