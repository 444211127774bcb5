"""Keeps what each stage has made for a sharded function, so that a loop pays for it once."""
