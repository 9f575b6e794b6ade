"""Into quantized weights, and out of them."""
