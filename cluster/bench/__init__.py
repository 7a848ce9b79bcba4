"""`dsv4 bench`: a load generator for any OpenAI-compatible server."""
