"""The steps' fields."""
