"""Retrieval: the label is an item, which the model has to find among all those of a catalogue."""
