"""From graph to graph: simplifications, and then the formats that suit the target."""
