"""Lets `python -m launch` stand for the `shardline` command."""

from launch.cli import main

main()
