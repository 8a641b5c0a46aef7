"""Answering from passages: the form in which a model is asked, and what supports its answer."""
