"""How to compute a problem on a target."""
