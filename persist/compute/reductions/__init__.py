"""The reductions of `persist.reductions`, for one bank, on the CPU and on the GPU."""
