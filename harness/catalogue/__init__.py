"""What the suite knows before it runs: requirements, releases, known defects and seeded faults."""
