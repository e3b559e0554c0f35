"""Exports a checkpoint as a folder that can be served without Shardline."""
