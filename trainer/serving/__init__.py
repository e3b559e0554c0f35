"""Scores requests from an export. Nothing here imports Ray, TorchRec or FBGEMM."""
