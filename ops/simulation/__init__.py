"""The production stages under seeded faults, held against a model. See docs/contributing.md."""
