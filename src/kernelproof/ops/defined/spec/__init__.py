"""What a definition says of its inputs, and how a reference or a kernel is called with them."""
