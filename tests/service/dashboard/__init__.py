"""A package, so that the browser is closed once its tests are over."""
