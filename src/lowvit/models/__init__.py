"""Building float models, and what travels with them."""
