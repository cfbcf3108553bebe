"""Many architectures and exporters, pruned by planc and its peers."""
