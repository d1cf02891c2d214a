"""Takes the builds that a config describes through the engine, and reports what came of them."""
