"""Speculative decoding: MTP, EAGLE3 and n-gram.

The host drafts, verifies and rewinds the KV cache. What it lacks is a way to take rejected tokens out of
the recurrent state, which `replay` gives every method.
"""
