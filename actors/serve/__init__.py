"""The HTTP server for a trained model. Only `ray_serve` imports Ray."""
