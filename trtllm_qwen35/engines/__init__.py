"""The engines that carry out a plan. `selection` chooses one, and `base` is their interface."""
