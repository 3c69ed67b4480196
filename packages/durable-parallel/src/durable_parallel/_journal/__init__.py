"""Journals that many branches can write to at once."""
