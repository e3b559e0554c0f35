"""A versioned manifest plus safetensors chunks."""
