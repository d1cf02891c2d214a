"""The HTTP server. Its core knows no API, and each API's folder translates requests and answers."""
