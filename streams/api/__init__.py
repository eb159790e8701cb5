"""The public functions: thin layers over what the commands use. Import them from `streams`."""
