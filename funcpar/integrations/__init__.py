"""Ways in from other training libraries. Each module here imports its library, which is an extra."""
