"""Choosing the next token: the one sampler of every engine that runs our model, and its grammars."""
