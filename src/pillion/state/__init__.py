"""Objects to a JSON structure with named arrays, and back."""
