"""Kernels for language models, written blind: none had been put through optest when it was committed.

The kernels are model-labelled: a language model wrote them, labelled them by construction, and compared
them with float64 and each wrong one with its mended twin. Each module lists `RIGHT`, `PLAIN` and `SUBTLE`.
A subtle fault is of one to several epsilons in the narrowest dtype listed, or touches few or small entries.
"""
