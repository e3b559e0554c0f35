"""The speed of sequence models: their attention, their steps, and their time to a given quality."""
