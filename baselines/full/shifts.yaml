# Not run. Classic control, with the remedy of Muppidi et al. (2024).
benchmarks: [ContRL/CartPoleShift-v0, ContRL/AcrobotShift-v0]
agents:
  - {algo: ppo, grid: {mitigations: [none, trac, crelu, recommended]}}
references: fresh
seeds: 20
out: results/shifts
