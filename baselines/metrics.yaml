# The demo's runs, with every metric on both batches: which of them see the loss of plasticity?
benchmarks: {id: ContRL/NineRooms-v0, n_tasks: 10}
agents:
  - ppo
  - {algo: ppo, mitigations: parseval}
seeds: 4
metrics: all
metric_options: {batch: both}
out: results/metrics
