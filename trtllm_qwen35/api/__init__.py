"""The HTTP API of every engine that runs our model. It imports neither torch nor the host.

A request goes one way: route, template, tokens, the engine's `Generator`, and back through one parser.
"""
