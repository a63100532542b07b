"""`EpisodeBuffer` and its parts: links, frames, views and hindsight."""
