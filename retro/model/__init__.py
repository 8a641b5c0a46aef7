"""The layers of a RETRO, and `RetroModel`."""
