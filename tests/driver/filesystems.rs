//! What a workload finds on a volume: its owner, its filesystem and its figures.
