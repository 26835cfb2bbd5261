"""Frontends check a model and translate it into core operators."""
