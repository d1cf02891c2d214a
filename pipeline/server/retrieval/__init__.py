"""Serves the programs that embed, rerank and classify. They batch concurrent requests themselves."""
