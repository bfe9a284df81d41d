"""Callbacks for other libraries' trainers, each a thin layer over `attach`."""
