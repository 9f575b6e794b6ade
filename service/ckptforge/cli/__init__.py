"""The commands that touch no tensor, and what all commands share."""
