"""Devices, their memory and graphs, and the collectives between them."""
