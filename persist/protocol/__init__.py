"""What the service and its clients share: messages, shared memory, addresses and keys."""
