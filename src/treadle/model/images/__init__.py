"""Gives a vision-language model its images."""
