"""From bytes to rows: a file for each format."""
