"""Input checks and conversions. They use only NumPy."""
