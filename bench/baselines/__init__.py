"""Other implementations of the same work. Each starts and ends with its data in host memory."""
