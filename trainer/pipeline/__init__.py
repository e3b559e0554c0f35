"""The engine that runs the stages of several batches at once. It knows no stage by name.

Stages declare what they touch (`stage`), and a schedule says when and where each runs (`schedule`).
From these, `compiler` derives every wait and release, `checker` proves the result free of races,
and `executor` issues it to threads and streams (`lanes`), or has `replay` launch a tick's stages as
one CUDA graph. Training and scoring both run on it.
"""
