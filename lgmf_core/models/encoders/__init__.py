"""Encoders: the networks that embed one scan."""
