"""Meta's names and layout for Llama, which torchtitan has too."""
