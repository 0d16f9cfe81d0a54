"""Rows as columns of arrays, for whichever process needs them."""
