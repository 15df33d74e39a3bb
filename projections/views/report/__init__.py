"""What a reset brought back, and what it left."""
