"""What a stream is made of: incoming bars, a symbol's track, and snapshots."""
