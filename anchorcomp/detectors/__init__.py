"""Networks and algorithms that measure horizons, subjects and layouts in images."""
