"""A package, so that its service is stopped once its tests are over."""
