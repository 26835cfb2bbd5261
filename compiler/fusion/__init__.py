"""Divides a graph into the groups that become kernels. This depends on the target."""
