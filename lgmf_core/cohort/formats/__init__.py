"""Parsers from bytes to arrays and text cells, independent of pipelines and participants."""
