"""`Run`, and the small objects that it is a front for."""
