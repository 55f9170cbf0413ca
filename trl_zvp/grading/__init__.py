"""Grade mathematical answers. Nothing here imports torch, so a worker starts quickly."""
