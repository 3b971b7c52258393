"""The reader interface, and the parts that several formats share."""
