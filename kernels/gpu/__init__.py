"""Every op as Triton kernels."""
