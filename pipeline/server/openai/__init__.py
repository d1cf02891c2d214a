"""OpenAI's API: its routes, the bodies of its requests, and the answers of each endpoint."""
