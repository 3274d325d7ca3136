"""Acting, valuing and one gradient step, written twice: with autograd, and fused."""
