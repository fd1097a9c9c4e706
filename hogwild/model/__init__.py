"""What the library must know about a user's model and loss."""
