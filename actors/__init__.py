"""The processes that train, score and serve. This is the only package that uses Ray.

It imports nothing here, as `actors.serve` also runs where Ray is not installed.
"""
