"""Stages, the schedules that order them, and the lanes that they run on."""
