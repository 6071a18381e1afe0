"""The mining job, the negative sampler and the offline miner."""
