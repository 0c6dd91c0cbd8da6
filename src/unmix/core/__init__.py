"""The values that everything else passes around, and the arithmetic under them."""
