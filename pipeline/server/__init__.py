"""An HTTP server that speaks OpenAI's API for one program. It needs the `serve` extra."""
