"""Where rows are kept. It knows nothing of draws or of episodes."""
