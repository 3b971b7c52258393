"""Compilation for the GPU, and the only calls into the CUDA driver."""
