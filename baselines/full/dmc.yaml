# Not run. The task swaps of DeepMind Control.
benchmarks: [ContRL/DMCWalker-v0, ContRL/DMCQuadruped-v0, ContRL/DMCDog-v0]
agents:
  - {algo: ppo, grid: {mitigations: [none, layer_norm, l2_init, redo, recommended]}}
references: fresh
seeds: 10
out: results/dmc
