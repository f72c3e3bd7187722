"""Training and sampling speed against the peers, on the real architecture with random weights."""
