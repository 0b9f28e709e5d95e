"""Choosing a backend and a device, and opening an engine on them."""
