"""Deciding, block by block and step by step, how many keys attention keeps."""
