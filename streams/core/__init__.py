"""What "changed" means, and what follows from it. Nothing in this package does I/O."""
