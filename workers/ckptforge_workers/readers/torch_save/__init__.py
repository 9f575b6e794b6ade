"""torch.save's files, read by byte range and without running their pickles."""
