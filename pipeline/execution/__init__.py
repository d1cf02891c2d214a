"""Getting nodes into the cache: found, fetched or built, each once."""
