"""Tiny random models of a real model's architecture, on which fast paths are checked."""
