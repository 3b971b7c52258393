"""The arithmetic: device functions and kernels for the GPU, and the SIMD loops for the CPU."""
