"""Every Triton kernel. These modules are imported only when a GPU is in use."""
