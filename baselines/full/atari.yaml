# Not run. The cycle of five games, with the remedy of Abbas et al. (2023).
benchmarks: ContRL/Atari-v0
agents:
  - {algo: dqn, grid: {mitigations: [none, crelu, redo]}}
references: fresh
seeds: 5
out: results/atari
