"""What a site computes, its shape and, where a private study may ask it, its sensitivity."""
