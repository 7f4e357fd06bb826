"""Our sampler on both backends of a classic host.

Host faults: its sampler ignores penalties, `min_p` and `seed`, and counts the prompt in `min_tokens`. With
MTP and EAGLE3 it ignores or refuses nearly everything else too. Its grammars are off by default, and a bad
one can end the server.

So the front end takes the settings out of each request, and sends them to the workers beside it. The host
sees a greedy request, and gets logits whose largest is that of the token which we chose.
"""
