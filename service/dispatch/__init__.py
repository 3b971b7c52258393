"""The compiled dispatcher: it chooses, sizes and computes every block, for every transport."""
