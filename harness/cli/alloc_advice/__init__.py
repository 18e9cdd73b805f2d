"""What a release does with an allocator setting, and what its author probably meant. Imports no torch."""
