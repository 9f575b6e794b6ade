"""The dashboard: plain files, which use only the public API."""
