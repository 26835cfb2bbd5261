"""The intermediate representation: symbolic shapes, the graph, and what an operator is."""
