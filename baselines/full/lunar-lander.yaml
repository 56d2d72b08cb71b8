# Not run. As in Chung et al. (2024), three runs on each of the 20 sequences.
benchmarks: ContRL/LunarLander-v0
agents:
  - {algo: ppo, grid: {mitigations: [none, parseval, layer_norm, shrink_and_perturb, l2_init, wasserstein, recommended]}}
references: fresh
seeds: 60
out: results/lunar-lander
