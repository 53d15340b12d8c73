"""What pillion knows about the libraries built on top of a framework. Each is imported once the script has its own."""
