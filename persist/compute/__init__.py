"""The ring, the backends and the kernels, with which both the engine and the service compute."""
