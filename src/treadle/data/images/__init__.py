"""Finds the images in rows, reads them, and makes the tokens that stand for them."""
