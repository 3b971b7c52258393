"""Scoring backends for the CPU and the GPU, and the rules that both compile."""
