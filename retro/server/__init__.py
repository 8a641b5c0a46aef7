"""OpenAI's HTTP API over the engine, with sources."""
