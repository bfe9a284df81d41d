"""Keep tokens, keys and passwords out of whatever we store or show."""
