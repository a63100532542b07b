"""`ReplayBuffer` and its parts: structure, storage, samplers and checkpoints."""
