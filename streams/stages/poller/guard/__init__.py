"""What a poll must pass before its rows are published, or its deletes believed."""
