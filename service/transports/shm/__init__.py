"""The shared-memory transport. `persist.protocol.shm_layout` specifies the memory."""
