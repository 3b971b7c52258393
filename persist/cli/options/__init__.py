"""Options that several commands share: their declarations, parsers and environment variables."""
