"""Recipes: `shardline train NAME` runs the file NAME.yaml of this folder."""
