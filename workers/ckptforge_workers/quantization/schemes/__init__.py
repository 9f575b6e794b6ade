"""A module for each family of quantized layouts, and the table of them."""
