"""Arguments to commands, errors to messages, and results to terminal tables."""
