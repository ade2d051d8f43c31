"""What runs, how fast, and whether it is right: `explain`, `report`, `compare` and `--check`."""
