"""Rules among a table's columns: finding them, reading declared ones, and building them in."""
