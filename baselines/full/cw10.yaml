# Not run. As in Wołczyk et al. (2021), 20 runs, and replay and exploration restart at each switch.
benchmarks: ContRL/CW10-v0
agents:
  - {algo: sac, restart: [replay_buffer, exploration], grid: {mitigations: [none, layer_norm]}}
references: fresh
seeds: 20
out: results/cw10
