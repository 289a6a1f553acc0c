"""Looking into models: their word vectors, the flow of their gradients, and their gates."""

from seqjax.analysis.dynamics import gate_activity, gradient_norms
from seqjax.analysis.space import VectorSpace

__all__ = ["VectorSpace", "gate_activity", "gradient_norms"]
