"""The batch on which the rule was settled."""
