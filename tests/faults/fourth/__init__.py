"""Kernels of the kinds found in libraries for training and serving language models, written blind.

The kernels are model-labelled: a language model wrote them and labelled them by construction, then confirmed
each label against float64 without optest. None had been put through optest when it was committed.

Each module of cases lists `RIGHT`, `WRONG` and `SUBTLE`. A subtle fault is worth about one to several
epsilons of the narrowest dtype listed, or touches only few or small entries. Every wrong kernel is a right
one with a keyword changed, so the same function with its defaults is the mended twin.
"""
